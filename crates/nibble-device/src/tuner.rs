//! Picks the library's algorithm for a product, by timing its candidates within a budget of memory traffic.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::blas::{Algorithm, Blas, Matmul, WORKSPACE_BYTES};
use crate::{Address, cache};

/// Beyond this the library's first choice is good, and the shapes are too many.
const MOST_TOKENS: i64 = 32;
const CANDIDATES: usize = 16;
const WARM_UPS: usize = 3;
const BUDGET_BYTES: usize = 1 << 30;
const FEWEST_REPEATS: usize = 5;
const MOST_REPEATS: usize = 20;

/// The option `tuning`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Tuning {
    Budget,
    Flat,
    Off,
}

/// The timed launches of each candidate. Noise per launch is about constant, so long launches need fewer.
pub fn repeats(weight_bytes: usize) -> usize {
    (BUDGET_BYTES / weight_bytes.max(1)).clamp(FEWEST_REPEATS, MOST_REPEATS)
}

/// What the timing of one product found.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contest {
    pub candidates: usize,
    pub repeats: usize,
    /// Its place in the library's order, from 0.
    pub winner: usize,
    /// Of one launch.
    pub winner_us: f64,
    /// `None` if the first choice failed.
    pub first_choice_us: Option<f64>,
}

/// Where a winner came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Timed,
    Memory,
    Disk,
}

#[derive(Debug)]
pub struct Choice {
    pub algorithm: Algorithm,
    /// `None` where the library's first choice was taken untimed.
    pub tuned: Option<(Source, Contest)>,
}

/// Winners, by the path of their entry on disk. The lock is held while timing, so that other threads wait and adopt
/// the result.
#[derive(Default)]
pub struct Tuner(Mutex<HashMap<PathBuf, (Algorithm, Contest)>>);

impl Tuner {
    pub fn of_process() -> &'static Self {
        static TUNER: LazyLock<Tuner> = LazyLock::new(Tuner::default);
        &TUNER
    }

    /// `weights` are the model's constant matrices with this product's shape. Without any, nothing is timed.
    pub fn choose(
        &self,
        blas: &dyn Blas,
        matmul: &Matmul,
        weights: &[Address],
        tuning: Tuning,
        cache_dir: &Path,
    ) -> Result<Choice> {
        let Matmul { batch, tokens, n, k, .. } = *matmul;
        let shape = format!("{batch} x [{tokens}, {k}] by [{k}, {n}]");
        ensure!([batch, tokens, n, k].iter().all(|&size| size > 0), "the sizes of {shape} must all be positive");
        let candidates = |most| {
            let found = blas.candidates(matmul, most).with_context(|| format!("no algorithm for {shape}"))?;
            ensure!(!found.is_empty(), "the library has no algorithm for {shape}; use gemm=invariant");
            Ok(found)
        };
        if tuning == Tuning::Off || tokens > MOST_TOKENS || batch > 1 || weights.is_empty() {
            return Ok(Choice { algorithm: candidates(1)?[0], tuned: None });
        }

        let bytes = (n as usize).saturating_mul(k as usize).saturating_mul(matmul.element.bytes());
        let repeats = if tuning == Tuning::Flat { MOST_REPEATS } else { repeats(bytes) };
        let key = xxh3_128(&serde_json::to_vec(&(blas.identity(), matmul, tuning, WORKSPACE_BYTES))?);
        let path = cache_dir.join("tuning").join(format!("{tokens}x{n}x{k}-{key:032x}.winner"));
        let read = || serde_json::from_slice(&cache::read_intact(&path)?).ok();
        let mut winners = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (source, (algorithm, contest)) = if let Some(&winner) = winners.get(&path) {
            (Source::Memory, winner)
        } else if let Some(winner) = read() {
            (Source::Disk, winner)
        } else {
            let winner = race(blas, matmul, &candidates(CANDIDATES)?, weights, repeats)
                .with_context(|| format!("every algorithm for {shape} failed"))?;
            // If another process was quicker, its winner stands, so that both give the same bits.
            let winner = read().unwrap_or(winner);
            if let Err(error) = cache::write_intact(&path, &serde_json::to_vec(&winner)?) {
                eprintln!(
                    "nibble: warning: cannot write {} ({error}), so the next process tunes anew and may give other \
                     bits. Set cache_dir to a writable folder.",
                    path.display()
                );
            }
            (Source::Timed, winner)
        };
        winners.insert(path, (algorithm, contest));
        Ok(Choice { algorithm, tuned: Some((source, contest)) })
    }
}

/// Successive launches take successive weights, so that these come from DRAM as they do in a decode step.
fn race(
    blas: &dyn Blas,
    matmul: &Matmul,
    candidates: &[Algorithm],
    weights: &[Address],
    repeats: usize,
) -> Result<(Algorithm, Contest)> {
    let mut rotation = weights.iter().copied().cycle();
    let time = |&algorithm| {
        let turn: Vec<_> = rotation.by_ref().take(WARM_UPS + repeats).collect();
        blas.time(matmul, algorithm, &turn[..WARM_UPS], &turn[WARM_UPS..])
    };
    let times: Vec<Result<Duration>> = candidates.iter().map(time).collect();
    let finished = times.iter().enumerate().filter_map(|(place, time)| Some((*time.as_ref().ok()?, place)));
    let Some((best, winner)) = finished.min() else {
        return Err(times.into_iter().find_map(Result::err).unwrap_or_else(|| anyhow!("there is no candidate")));
    };
    let per_launch = |time: Duration| (time.as_nanos() / repeats as u128) as f64 / 1e3;
    let first_choice_us = times[0].as_ref().ok().copied().map(per_launch);
    let contest = Contest { candidates: times.len(), repeats, winner, winner_us: per_launch(best), first_choice_us };
    Ok((candidates[winner], contest))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::Kernel;
    use crate::blas::{Element, Strides};

    /// Candidate `i` takes `microseconds[i]` a launch, or fails if that is 0.
    struct Fake {
        identity: &'static str,
        microseconds: Vec<u64>,
        /// The weights of each call of `time`.
        turns: Mutex<Vec<Vec<Address>>>,
    }

    fn fake(microseconds: &[u64]) -> Fake {
        Fake { identity: "GPU, 1", microseconds: microseconds.into(), turns: Mutex::default() }
    }

    impl Blas for Fake {
        fn identity(&self) -> String {
            self.identity.into()
        }

        fn candidates(&self, _: &Matmul, most: usize) -> Result<Vec<Algorithm>> {
            Ok((0..self.microseconds.len().min(most) as u64).map(|place| Algorithm([!place; 8])).collect())
        }

        fn time(&self, _: &Matmul, algorithm: Algorithm, warm_ups: &[Address], timed: &[Address]) -> Result<Duration> {
            self.turns.lock().unwrap().push([warm_ups, timed].concat());
            let each = self.microseconds[!algorithm.0[0] as usize];
            ensure!(each > 0, "not supported");
            Ok(Duration::from_micros(each * timed.len() as u64))
        }

        fn kernel(&self, _: &Matmul, algorithm: Algorithm) -> Kernel {
            Kernel::library_call(!algorithm.0[0] as usize)
        }
    }

    fn product(tokens: i64, n: i64, k: i64) -> Matmul {
        let (x, w) = (Strides { k_inner: true, outer: k, batch: 0 }, Strides { k_inner: false, outer: n, batch: 0 });
        Matmul { element: Element::Bfloat16, batch: 1, tokens, n, k, x, w, factors: [1f32.to_bits(), 0] }
    }

    /// The chosen candidate's place, and where it came from.
    fn choose(tuner: &Tuner, blas: &Fake, matmul: Matmul, tuning: Tuning, folder: &Path) -> (u64, Option<Source>) {
        let choice = tuner.choose(blas, &matmul, &[256], tuning, folder).unwrap();
        (!choice.algorithm.0[0], choice.tuned.map(|tuned| tuned.0))
    }

    #[test]
    fn repeats_follow_the_budget() {
        // Qwen3-4B's projections of 47.5 MiB and its head of 742 MiB, and 90 MiB.
        for (n, k, budgeted) in [(9728, 2560, 20), (18432, 2560, 11), (151936, 2560, 5), (1, 1, 20)] {
            for (tuning, expected) in [(Tuning::Budget, budgeted), (Tuning::Flat, 20)] {
                let (blas, folder) = (fake(&[7]), tempfile::tempdir().unwrap());
                let choice = Tuner::default().choose(&blas, &product(1, n, k), &[256], tuning, folder.path()).unwrap();
                assert_eq!(choice.tuned.unwrap().1.repeats, expected);
                assert_eq!(blas.turns.lock().unwrap()[0].len(), WARM_UPS + expected);
            }
        }
    }

    #[test]
    fn the_quickest_wins_on_rotating_weights_and_failures_are_skipped() {
        let (blas, folder, weights) = (fake(&[9, 0, 4, 4, 6]), tempfile::tempdir().unwrap(), [10, 20, 30, 40]);
        let choice = Tuner::default().choose(&blas, &product(1, 8, 8), &weights, Tuning::Budget, folder.path());
        let contest = Contest { candidates: 5, repeats: 20, winner: 2, winner_us: 4.0, first_choice_us: Some(9.0) };
        assert_eq!(choice.unwrap().tuned, Some((Source::Timed, contest)));
        assert!(blas.turns.lock().unwrap().concat().into_iter().eq(weights.into_iter().cycle().take(5 * 23)));
    }

    #[test]
    fn a_winner_is_kept_in_memory_and_on_disk_until_its_key_changes() {
        let (tuner, folder, matmul) = (Tuner::default(), tempfile::tempdir().unwrap(), product(1, 8, 8));
        let budget = |tuner: &Tuner, blas: &Fake, matmul| choose(tuner, blas, matmul, Tuning::Budget, folder.path());
        assert_eq!(budget(&tuner, &fake(&[3, 1, 2]), matmul), (1, Some(Source::Timed)));
        let later = fake(&[3, 2, 1]);
        assert_eq!(budget(&tuner, &later, matmul), (1, Some(Source::Memory)));
        assert_eq!(budget(&Tuner::default(), &later, matmul), (1, Some(Source::Disk)));
        assert!(later.turns.lock().unwrap().is_empty());

        let anew = (2, Some(Source::Timed));
        assert_eq!(budget(&tuner, &later, product(2, 8, 8)), anew);
        assert_eq!(budget(&tuner, &later, Matmul { element: Element::Float16, ..matmul }), anew);
        assert_eq!(choose(&tuner, &later, matmul, Tuning::Flat, folder.path()), anew);
        assert_eq!(budget(&tuner, &Fake { identity: "GPU, 2", ..later }, matmul), anew);
        for entry in fs::read_dir(folder.path().join("tuning")).unwrap() {
            fs::write(entry.unwrap().path(), "damaged, and longer than a checksum").unwrap();
        }
        assert_eq!(budget(&Tuner::default(), &fake(&[3, 2, 1]), matmul), anew);
    }

    #[test]
    fn threads_tune_once_even_without_a_disk() {
        let (tuner, blas, file) = (Tuner::default(), fake(&[2, 1]), tempfile::NamedTempFile::new().unwrap());
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_eq!(choose(&tuner, &blas, product(1, 8, 8), Tuning::Budget, file.path()).0, 1));
            }
        });
        assert_eq!(blas.turns.lock().unwrap().len(), 2);
    }

    #[test]
    fn only_few_tokens_on_constant_weights_are_timed() {
        let (tuner, blas, folder) = (Tuner::default(), fake(&[2, 1]), tempfile::tempdir().unwrap());
        let (few, folder) = (product(32, 8, 8), folder.path());
        assert_eq!(choose(&tuner, &blas, product(33, 8, 8), Tuning::Budget, folder), (0, None));
        assert_eq!(choose(&tuner, &blas, Matmul { batch: 2, ..few }, Tuning::Budget, folder), (0, None));
        assert_eq!(choose(&tuner, &blas, few, Tuning::Off, folder), (0, None));
        assert!(tuner.choose(&blas, &few, &[], Tuning::Budget, folder).unwrap().tuned.is_none());
        assert!(blas.turns.lock().unwrap().is_empty());
        assert_eq!(choose(&tuner, &blas, few, Tuning::Budget, folder), (1, Some(Source::Timed)));
    }

    #[test]
    fn bad_sizes_and_hopeless_products_are_errors() {
        let folder = tempfile::tempdir().unwrap();
        let error = |microseconds: &[u64], matmul| {
            let choice = Tuner::default().choose(&fake(microseconds), &matmul, &[256], Tuning::Budget, folder.path());
            format!("{:#}", choice.unwrap_err())
        };
        for matmul in [product(0, 8, 8), product(1, -8, 8), product(1, 8, 0), Matmul { batch: 0, ..product(1, 8, 8) }] {
            assert!(error(&[1], matmul).contains("must all be positive"));
        }
        assert!(error(&[], product(1, 8, 8)).contains("no algorithm"));
        assert!(error(&[0, 0], product(1, 8, 8)).contains("failed: not supported"));
    }
}
