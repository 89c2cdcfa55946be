//! Medians, and a confidence interval for one that assumes nothing about the distribution.

use serde::Serialize;

/// The fewest samples that have a 95% interval.
pub const FEWEST_SAMPLES: usize = 6;

pub fn median(samples: &[f64]) -> f64 {
    let sorted = sorted(samples);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// A median with an interval that holds the true one with a probability of at least 95%.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// The interval is that of the sign test: the number of samples below the true median is binomial.
    pub fn of(samples: &[f64]) -> Self {
        let (sorted, n) = (sorted(samples), samples.len());
        assert!(n >= FEWEST_SAMPLES, "too few samples for an interval");
        // Logarithms, as 2^-n underflows for a long run.
        let mut log_term = -(n as f64) * std::f64::consts::LN_2;
        let (mut tail, mut outside) = (log_term.exp(), 0);
        loop {
            log_term += ((n - outside) as f64 / (outside + 1) as f64).ln();
            tail += log_term.exp();
            if tail > 0.025 {
                return Self { median: median(samples), low: sorted[outside], high: sorted[n - 1 - outside] };
            }
            outside += 1;
        }
    }
}

fn sorted(samples: &[f64]) -> Vec<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn medians_of_odd_and_even_counts() {
        assert_eq!(median(&[9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median(&[9.0, 1.0, 2.0, 4.0]), 3.0);
    }

    #[test]
    fn intervals_have_the_ranks_of_the_sign_test() {
        for (n, low, high) in [(6, 1, 6), (9, 2, 8), (20, 6, 15), (100, 40, 61), (2000, 956, 1045)] {
            let estimate = Estimate::of(&(1..=n).rev().map(f64::from).collect::<Vec<_>>());
            assert_eq!((estimate.low, estimate.high), (low.into(), high.into()), "{n} samples");
        }
    }

    #[test]
    fn intervals_cover_the_true_median_of_skewed_noise() {
        let mut random = fastrand::Rng::with_seed(1);
        let covers = |_: &i32| {
            let estimate = Estimate::of(&[(); 20].map(|()| random.f64().powi(3)));
            (estimate.low..=estimate.high).contains(&0.125)
        };
        assert!((1880..1960).contains(&(0..2000).filter(covers).count()));
    }
}
