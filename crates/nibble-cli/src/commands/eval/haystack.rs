//! Prompts that hide a number in filler, and end where it has to be repeated.

use anyhow::{Result, ensure};
use fastrand::Rng;

/// How far into the filler a needle lies, in percent.
pub const DEPTHS: [usize; 5] = [0, 25, 50, 75, 100];
/// The part of the context that is left for the answer.
pub const ANSWER_TOKENS: usize = 8;

type Encode<'a> = &'a dyn Fn(&str) -> Result<Vec<u32>>;

pub struct Haystack {
    pub depth: usize,
    pub number: String,
    pub ids: Vec<u32>,
}

const PEOPLE: [&str; 12] = [
    "the baker",
    "a surveyor",
    "the night porter",
    "an old sailor",
    "the teacher",
    "a beekeeper",
    "the mayor",
    "a young nurse",
    "the carpenter",
    "a tired driver",
    "the librarian",
    "an engineer",
];
const DEEDS: [&str; 12] = [
    "repaired", "painted", "counted", "sold", "carried", "borrowed", "measured", "cleaned", "ordered", "found",
    "sketched", "wrapped",
];
const GOODS: [&str; 12] = [
    "chairs", "lanterns", "maps", "barrels", "ladders", "blankets", "clocks", "baskets", "ropes", "kettles",
    "bicycles", "boots",
];
const PLACES: [&str; 12] = [
    "harbour",
    "mill",
    "station",
    "orchard",
    "chapel",
    "market",
    "bridge",
    "museum",
    "quarry",
    "lighthouse",
    "theatre",
    "stable",
];
const TIMES: [&str; 8] = [
    "On Monday",
    "Before dawn",
    "After the storm",
    "Last winter",
    "At noon",
    "During the fair",
    "In the evening",
    "A week later",
];
const MOODS: [&str; 8] = ["quiet", "crowded", "cold", "flooded", "closed", "brightly lit", "dusty", "empty"];

/// `trials` haystacks for each depth, all of one length, each with its own filler and needle. They begin
/// with the tokens `start`.
pub fn build(start: &[u32], encode: Encode<'_>, context: usize, trials: usize, seed: u64) -> Result<Vec<Haystack>> {
    let mut random = Rng::with_seed(seed);
    let depths = DEPTHS.into_iter().flat_map(|depth| std::iter::repeat_n(depth, trials));
    depths.map(|depth| haystack(start, encode, context, depth, &mut random)).collect()
}

fn haystack(start: &[u32], encode: Encode<'_>, context: usize, depth: usize, random: &mut Rng) -> Result<Haystack> {
    let (place, number) = (pick(random, &PLACES), random.u32(10_000..100_000).to_string());
    let lead = format!("The secret code of the {place} is");
    let start = [start.to_vec(), encode("This report contains a secret code. Remember it.\n")?];
    let needle = encode(&format!(" {lead} {number}."))?;
    let question = encode(&format!("\nWhat is the secret code of the {place}? {lead}"))?;
    let (start, mut filler, mut boundaries) = (start.concat(), Vec::new(), vec![0]);
    let fixed = start.len() + needle.len() + question.len() + ANSWER_TOKENS;
    ensure!(context >= 2 * fixed, "a context of {context} is too short to hide a needle; use at least {}", 2 * fixed);

    let room = context - fixed;
    while filler.len() < room {
        filler.extend(encode(&sentence(random))?);
        ensure!(boundaries.last() < Some(&filler.len()), "the tokenizer drops English text");
        boundaries.push(filler.len());
    }
    // The first sentence loses its start, so that the last is whole.
    let cut = filler.len() - room;
    let place = boundaries.into_iter().map(|boundary| boundary.saturating_sub(cut));
    let (before, after) = filler[cut..].split_at(place.min_by_key(|at| at.abs_diff(room * depth / 100)).unwrap_or(0));
    Ok(Haystack { depth, number, ids: [&start, before, &needle, after, &question].concat() })
}

/// Some have numbers, so that the needle does not stand out by its digits alone.
fn sentence(random: &mut Rng) -> String {
    let [person, other, deed, goods, place, time, mood] =
        [&PEOPLE[..], &PEOPLE, &DEEDS, &GOODS, &PLACES, &TIMES, &MOODS].map(|words| pick(random, words));
    match random.u8(..6) {
        0 => format!(" {time}, {person} {deed} {} {goods} near the {place}.", random.u32(2..900)),
        1 => format!(" The {place} was {mood} when {person} {deed} the {goods}."),
        2 => format!(" Nobody knew why {person} had {deed} so many {goods} for {other}."),
        3 => format!(" {time}, {person} met {other} at the {place}, which was {mood}."),
        4 => format!(" Since {}, the {goods} have been kept behind the {place}.", random.u32(1700..2000)),
        _ => format!(" It was {person}, and not {other}, who {deed} the {goods}."),
    }
}

fn pick(random: &mut Rng, words: &[&'static str]) -> &'static str {
    words[random.usize(..words.len())]
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_needle_lies_once_at_its_depth_in_varied_filler() {
        let haystacks = build(&[1], &|text| Ok(text.chars().map(u32::from).collect()), 8000, 2, 0).unwrap();
        assert_eq!(haystacks.iter().map(|one| one.depth).collect::<Vec<_>>(), [0, 0, 25, 25, 50, 50, 75, 75, 100, 100]);
        assert_eq!(haystacks.iter().map(|one| &one.number).collect::<HashSet<_>>().len(), 10);
        for Haystack { depth, number, ids } in haystacks {
            assert_eq!((ids[0], ids.len()), (1, 8000 - ANSWER_TOKENS));
            let text: String = ids.into_iter().filter_map(char::from_u32).collect();
            let [(at, _)] = text.match_indices(&number).collect::<Vec<_>>()[..] else { panic!("one needle") };
            assert!((at * 100 / text.len()).abs_diff(depth) <= 2, "{at} for {depth}%");
            let sentences: Vec<_> = text.split('.').collect();
            assert!(sentences.iter().collect::<HashSet<_>>().len() * 10 > sentences.len() * 9);
        }
    }
}
