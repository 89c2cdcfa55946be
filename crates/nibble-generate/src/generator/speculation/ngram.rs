//! Drafts by copying: where the text's last tokens have come before, it is likely to go on as it did there.

use std::collections::HashMap;

use anyhow::Result;
use nibble_graph::sample::random_at;

use crate::generator::drafter::{Drafter, Offer, Text};
use crate::generator::request::{MOST_DRAFTS, RequestId};

/// The lengths of the runs of tokens that are looked up, the shortest first.
const RUNS: [usize; 3] = [2, 4, 8];
/// A match is not followed back further. Its length beyond the shortest run is its grade.
const LONGEST_MATCH: usize = 16;

#[derive(Default)]
pub(in crate::generator) struct Ngram {
    indexes: HashMap<RequestId, Index>,
}

/// Where each run of one text ended last. Runs that share a hash only cost a draft.
#[derive(Default)]
struct Index {
    ends: HashMap<u64, u32>,
    /// The runs that end up to here are in it.
    length: usize,
}

/// The hashes of the runs that end `tokens`, the shortest first.
fn last_runs(tokens: &[u32]) -> impl Iterator<Item = u64> {
    let hashes = tokens.iter().rev().take(RUNS[RUNS.len() - 1]).scan(0, |hash, &token| {
        *hash = random_at(*hash, u64::from(token) + 1);
        Some(*hash)
    });
    hashes.zip(1..).filter(|(_, length)| RUNS.contains(length)).map(|(hash, _)| hash)
}

impl Index {
    /// Where the text's end has come before, as the position after that place, and how many tokens agree.
    fn find(&mut self, tokens: &[u32]) -> Option<(usize, usize)> {
        for end in self.length + 1..tokens.len() {
            self.ends.extend(last_runs(&tokens[..end]).map(|run| (run, end as u32)));
            self.length = end;
        }
        let end = last_runs(tokens).filter_map(|run| self.ends.get(&run)).last().map(|&end| end as usize)?;
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        Some((end, pairs.take_while(|(earlier, last)| earlier == last).count()))
    }

    /// A copy that reaches the text's end goes on with what it has copied.
    fn continuation(&mut self, tokens: &[u32], count: usize) -> Vec<u32> {
        let source = self.find(tokens).map_or(&[][..], |(end, _)| &tokens[end..]);
        source.iter().cycle().take(count).copied().collect()
    }
}

impl Drafter for Ngram {
    fn offer(&mut self, text: Text<'_>) -> Offer {
        let found = self.indexes.entry(text.id()).or_default().find(text.tokens());
        found
            .map_or(Offer::default(), |(_, length)| Offer { count: MOST_DRAFTS, grade: length.saturating_sub(RUNS[0]) })
    }

    fn draft(&mut self, wanted: &[(Text<'_>, usize)]) -> Result<Vec<Vec<u32>>> {
        let draft = |&(text, count): &(Text<'_>, usize)| {
            self.indexes.entry(text.id()).or_default().continuation(text.tokens(), count)
        };
        Ok(wanted.iter().map(draft).collect())
    }

    fn forget(&mut self, id: RequestId) {
        self.indexes.remove(&id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_growing_text_continues_from_the_latest_place_of_its_longest_run() {
        let (mut random, mut lengths) = (fastrand::Rng::with_seed(1), [0; 9]);
        let text: Vec<u32> = (0..600).map(|_| random.u32(..3)).collect();
        let mut index = Index::default();
        for tokens in (1..text.len()).filter(|_| random.bool()).map(|length| &text[..length]) {
            let place = |run: usize| (run..tokens.len()).rfind(|&end| tokens.ends_with(&tokens[end - run..end]));
            let expected = RUNS.iter().rev().find_map(|&run| Some((run, place(run)?)));
            assert_eq!(index.find(tokens).map(|(end, _)| end), expected.map(|(_, end)| end));
            lengths[expected.map_or(0, |(run, _)| run)] += 1;
        }
        assert!([0, 2, 4, 8].iter().all(|&run| lengths[run] > 0), "{lengths:?}");
    }

    #[test]
    fn a_copy_runs_on_into_itself() {
        let tokens = [9, 1, 2, 3, 1, 2, 3, 1];
        assert_eq!(Index::default().find(&tokens), Some((5, 4)));
        assert_eq!(Index::default().continuation(&tokens, 5), [2, 3, 1, 2, 3]);
        assert_eq!(Index::default().continuation(&tokens[..4], 5), [0u32; 0]);
    }
}
