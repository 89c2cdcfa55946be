//! Fits the rates of `tiles.rs` to a GPU: times every candidate for a model's projections, and then looks for the rates
//! whose choices lose the least against the fastest candidates.
//!
//!     cargo test --release -p nibble-ops refit -- --ignored --nocapture

use std::time::Instant;

use anyhow::{Result, bail};
use nibble_device::{Address, Device, KernelOrigin, Launch};
use nibble_graph::DataType;

use super::gemm::Gemm;
use super::layout::Layout;
use super::tiles::{RATES, Rates, candidates, slices};
use super::{Packed, Product};
use crate::{Arg, Buffer, Call, Params, Place, Planner, Target};

/// Qwen2.5-7B's, as (K, N).
const PROJECTIONS: [(usize, usize); 4] = [(3584, 4608), (3584, 3584), (3584, 37888), (18944, 3584)];
const TOKENS: [usize; 10] = [16, 32, 64, 96, 128, 192, 256, 512, 1024, 2048];
/// Products take their weights in turn from this much memory, several times any L2, so that they are cold.
const WEIGHT_BYTES: usize = 600 << 20;

/// One product, and the seconds that each candidate took.
struct Case {
    weights: Packed,
    tokens: usize,
    times: Vec<(Gemm, f64)>,
}

impl Case {
    /// The time of the candidate that these rates choose, over the least.
    fn loss(&self, rates: &Rates, target: &Target) -> f64 {
        let chosen = self.times.iter().min_by_key(|(gemm, _)| gemm.estimate(rates, target, &self.weights, self.tokens));
        chosen.unwrap().1 / self.times.iter().map(|time| time.1).fold(f64::INFINITY, f64::min)
    }
}

fn mean_loss(cases: &[Case], rates: &Rates, target: &Target) -> f64 {
    cases.iter().map(|case| case.loss(rates, target)).sum::<f64>() / cases.len() as f64
}

fn numbers(Rates { cycles, dense }: &mut Rates) -> [&mut usize; 13] {
    [
        &mut cycles.l2_bytes,
        &mut cycles.memory_bytes,
        &mut cycles.expansion,
        &mut cycles.piece_start,
        &mut cycles.launch,
        &mut dense.l2_bytes,
        &mut dense.least_l2_bytes,
        &mut dense.most_l2_bytes,
        &mut dense.arriving_bytes,
        &mut dense.memory_bytes,
        &mut dense.partial_bytes,
        &mut dense.hundred_tokens,
        &mut dense.piece_start,
    ]
}

/// Scales one number at a time, for as long as that gains more than noise would.
fn fit(cases: &[Case], target: &Target, mut rates: Rates) -> Rates {
    const LEAST_GAIN: f64 = 0.0005;
    loop {
        let scaled = |index: usize, percent: usize| {
            let mut trial = rates;
            let number = &mut numbers(&mut trial)[index];
            **number = (**number * percent).div_ceil(100);
            (mean_loss(cases, &trial, target), trial)
        };
        let trials = (0..numbers(&mut { rates }).len())
            .flat_map(|index| [90, 110, 75, 133, 50, 200].map(|percent| scaled(index, percent)));
        match trials.min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((loss, trial)) if loss + LEAST_GAIN < mean_loss(cases, &rates, target) => rates = trial,
            _ => return rates,
        }
    }
}

/// A device with memory for the products to be timed.
struct Bench<'a> {
    device: &'a dyn Device,
    target: Target,
    /// The size of each buffer.
    bytes: usize,
    weights: Address,
    x: Address,
    y: Address,
    partials: Address,
}

impl<'a> Bench<'a> {
    fn new(device: &'a dyn Device, bytes: usize) -> Result<Self> {
        let info = device.info();
        let target = Target {
            arch: info.arch,
            multiprocessors: info.multiprocessors,
            shared_per_block: info.shared_per_block,
            shared_per_multiprocessor: info.shared_per_multiprocessor,
            warpgroup_mma: info.warpgroup_mma,
            cluster_stores: info.cluster_stores,
            ..Target::SMALLEST
        };
        // Zeros would draw less power than real weights, and so run at a higher clock. Any pair of these is finite.
        let noise: Vec<_> = (0..bytes as u32).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 24) as u8 & 0xbb).collect();
        let filled = || device.allocate(bytes).and_then(|address| device.upload(address, &noise).map(|()| address));
        Ok(Self { device, target, bytes, weights: filled()?, x: filled()?, y: filled()?, partials: filled()? })
    }

    fn calls(&self, gemm: Gemm, weights: Packed, tokens: usize) -> Vec<Call> {
        let [x, y] = [self.x, self.y].map(|address| Buffer::Constant(address).into());
        let (x_stride, width) = (weights.k, weights.rows);
        let mut planner = Planner::new(&self.target, 0, &[], &[]);
        gemm.plan(
            &mut planner,
            &Product {
                weights,
                tokens,
                x,
                x_stride,
                y,
                width,
                gate: None,
                bias: None,
                residual: None,
                normalized: None,
                next_norm: None,
            },
        );
        planner.finish().calls
    }

    fn bind(&self, calls: &[Call]) -> Result<Vec<Launch>> {
        let address = |place: &Place| match place.buffer {
            Buffer::Constant(address) => address + place.offset as Address,
            _ => self.partials,
        };
        let origin = KernelOrigin::embedded(std::env::temp_dir().join("nibble-refit"));
        let specs: Vec<_> = calls.iter().map(|call| &call.kernel).collect();
        let launch = |(call, kernel): (&Call, _)| {
            let mut params = Params::default();
            for field in &call.args {
                let at = params.push(&field.arg);
                match &field.arg {
                    Arg::Pointer { place: Some(place), .. } => params.set_word(at, address(place)),
                    Arg::TensorMap { place, map } => {
                        let words: [u64; 16] = bytemuck::cast(self.device.encode_tensor_map(address(place), map)?);
                        words.into_iter().enumerate().for_each(|(index, word)| params.set_word(at + 8 * index, word));
                    }
                    Arg::Check { .. } => bail!("a product checks nothing"),
                    _ => {}
                }
            }
            let (grid, threads) = (call.grid.map(|size| size as u32), call.threads as u32);
            let (shared_bytes, overlap) = (call.least_shared_bytes as u32, self.target.overlaps());
            Ok(Launch { kernel, grid, threads, shared_bytes, overlap, params: params.finish() })
        };
        calls.iter().zip(self.device.compile(&specs, self.target.arch, &origin)?).map(launch).collect()
    }

    /// Each candidate runs as a graph of products with distinct weights, and the least of three replays counts.
    fn time(&self, layout: Layout, (k, rows): (usize, usize), tokens: usize) -> Result<Case> {
        let weights = Packed { address: self.weights, layout, k, rows };
        let copies = (self.bytes / weights.bytes()).min(16);
        let copy = |index| Packed { address: self.weights + (index % copies * weights.bytes()) as Address, ..weights };
        let gemms = candidates(&self.target, &weights, tokens, slices(&self.target, &weights, tokens, false));
        // Compiles all of them at once.
        self.bind(&gemms.iter().flat_map(|&gemm| self.calls(gemm, weights, tokens)).collect::<Vec<_>>())?;
        let mut times = Vec::new();
        for gemm in gemms {
            let calls: Vec<_> = (0..2 * copies).flat_map(|index| self.calls(gemm, copy(index), tokens)).collect();
            let mut graph = self.device.record(&self.bind(&calls)?)?;
            let mut least = f64::INFINITY;
            for _ in 0..3 {
                let start = Instant::now();
                graph.replay()?;
                self.device.synchronize()?;
                least = least.min(start.elapsed().as_secs_f64());
            }
            times.push((gemm, least / (2 * copies) as f64));
        }
        Ok(Case { weights, tokens, times })
    }
}

const INT4: Layout = Layout { dtype: DataType::F16, bits: 4, block: 32, zero_points: false, fp4: false };
const DENSE: Layout = Layout { bits: 16, block: 128, ..INT4 };

fn products() -> impl Iterator<Item = (Layout, (usize, usize), usize)> {
    let of_layout =
        |layout| PROJECTIONS.into_iter().flat_map(move |shape| TOKENS.map(|tokens| (layout, shape, tokens)));
    [INT4, DENSE].into_iter().flat_map(of_layout)
}

#[test]
#[ignore = "needs a GPU, and takes minutes"]
fn on_the_first_gpu() -> Result<()> {
    let device = nibble_device::cuda::open(0)?;
    let bench = Bench::new(&*device, WEIGHT_BYTES)?;
    let cases = products().map(|(layout, shape, tokens)| bench.time(layout, shape, tokens));
    let (cases, target) = (cases.collect::<Result<Vec<_>>>()?, &bench.target);
    let fitted = fit(&cases, target, RATES);
    println!("{}: the chosen candidate's time over the least, with today's rates and the fitted", device.info().name);
    for case in &cases {
        let (Packed { layout, k, rows, .. }, tokens) = (case.weights, case.tokens);
        let [today, then] = [RATES, fitted].map(|rates| case.loss(&rates, target));
        println!("{:2} bits, K {k:5}, N {rows:5}, {tokens:4} tokens: {today:.3} {then:.3}", layout.bits);
    }
    let [today, then] = [RATES, fitted].map(|rates| mean_loss(&cases, &rates, target));
    println!("mean: {today:.3} {then:.3}\n{fitted:#?}");
    Ok(())
}

#[test]
fn the_bench_runs_every_candidate() -> Result<()> {
    let device = nibble_emulator::open()?;
    let bench = Bench::new(&*device, 8192)?;
    device.zero(bench.y, bench.bytes)?;
    let case = bench.time(INT4, (128, 64), 16)?;
    let mut y = [0; 16 * 64 * 2];
    device.download(&mut y, bench.y)?;
    assert!(case.times.len() > 1 && y.chunks(64 * 2).all(|row| row.iter().any(|&byte| byte != 0)));
    Ok(())
}

#[test]
fn the_fit_finds_rates_that_choose_as_the_true_ones_do() {
    let target =
        Target { arch: 90, multiprocessors: 132, shared_per_block: 227 << 10, warpgroup_mma: true, ..Target::SMALLEST };
    let mut truth = RATES;
    truth.cycles.launch *= 8;
    let case = |(layout, (k, rows), tokens)| {
        let weights = Packed { address: 0, layout, k, rows };
        let timed = |gemm: Gemm| (gemm, gemm.estimate(&truth, &target, &weights, tokens) as f64);
        let gemms = candidates(&target, &weights, tokens, slices(&target, &weights, tokens, false));
        Case { weights, tokens, times: gemms.into_iter().map(timed).collect() }
    };
    let cases: Vec<_> = products().filter(|product| product.0 == INT4).map(case).collect();
    let [before, after] = [RATES, fit(&cases, &target, RATES)].map(|rates| mean_loss(&cases, &rates, &target));
    assert!(after - 1.0 < (before - 1.0) / 10.0, "from {before} to {after}");
}
