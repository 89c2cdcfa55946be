//! Every format, shape and GPU gets a kernel, and its launch meets the conditions that the kernel counts on.

use nibble_graph::DataType;

use super::layout::Layout;
use super::{Gemv, MOST, Packed, Product, tiles};
use crate::{Arg, Buffer, Call, Planner, Target};

/// GPUs as (architecture, multiprocessors, KiB of shared memory for a block).
const GPUS: [(u32, usize, usize); 6] =
    [(80, 108, 163), (86, 1, 99), (89, 128, 99), (90, 132, 227), (90, 7, 227), (120, 170, 99)];

fn targets() -> impl Iterator<Item = Target> {
    GPUS.into_iter().flat_map(|(arch, multiprocessors, shared)| {
        [false, true].map(|batch_invariant| Target {
            arch,
            multiprocessors,
            shared_per_block: shared << 10,
            shared_per_multiprocessor: (shared + 1) << 10,
            memory_bytes_per_ns: 3000,
            warpgroup_mma: arch == 90,
            cluster_stores: arch == 90,
            batch_invariant,
            ..Target::SMALLEST
        })
    })
}

fn layouts() -> Vec<Layout> {
    let layout = |bits, block, zero_points| Layout { dtype: DataType::F16, bits, block, zero_points, fp4: false };
    let mut layouts = vec![layout(16, 128, false)];
    for block in [16, 32, 64, 128] {
        layouts.extend([(4, false), (4, true), (8, false), (8, true)].map(|(bits, zeros)| layout(bits, block, zeros)));
    }
    layouts
}

fn product(weights: Packed, tokens: usize) -> Product {
    let place = Buffer::Constant(0).into();
    Product {
        weights,
        tokens,
        x: place,
        x_stride: weights.k.next_multiple_of(8),
        y: place,
        width: weights.rows,
        gate: None,
        bias: None,
        residual: None,
        normalized: None,
        next_norm: None,
    }
}

fn sweep(token_counts: &[usize], mut check: impl FnMut(&Target, &Product)) {
    for (target, layout) in targets().flat_map(|target| layouts().into_iter().map(move |l| (target.clone(), l))) {
        for k in [1, 300, 896, 4096, 4229, 8192, 28672, MOST] {
            for rows in [1, 200, 4096, 151_936] {
                for &tokens in token_counts {
                    check(&target, &product(Packed { address: 0, layout, k, rows }, tokens));
                }
            }
        }
    }
}

/// A compile-time parameter.
fn parameter(call: &Call, name: &str) -> usize {
    call.kernel.defines.iter().find(|define| define.0 == name).unwrap().1.parse().unwrap()
}

/// The `int` of this name, or the elements of that array.
fn integers(call: &Call, name: &str) -> Vec<usize> {
    let mut fields = call.args.iter().skip_while(|field| field.name != name);
    let elements = fields.next().into_iter().chain(fields.take_while(|field| field.name.is_empty()));
    elements.filter_map(|field| if let Arg::I32(value) = field.arg { Some(value as usize) } else { None }).collect()
}

#[test]
fn few_tokens_get_a_gemv_that_fits() {
    sweep(&[1, 2, 4, 5, 8], |target, product| {
        let (weights, tokens) = (&product.weights, product.tokens);
        let case = format_args!("{tokens} tokens, {weights:?}, {target:?}");
        let gemv = Gemv::choose(target, weights, None, tokens).unwrap_or_else(|| panic!("no GEMV for {case}"));
        let call = gemv.call(target, product, None, None, [None, None]);
        assert!(call.least_shared_bytes <= target.shared_per_block, "{case}");
        if gemv.streams() {
            assert!(target.arch >= 90 || parameter(&call, "X_DEPTH") == 1, "{gemv:?} for {case}");
            return assert!(parameter(&call, "SHARED_BYTES") <= call.least_shared_bytes, "{gemv:?} for {case}");
        }
        let [batch, widest] = ["batch", "widest"].map(|name| integers(&call, name)[0]);
        let rings = 16 * parameter(&call, "DEPTH") * parameter(&call, "STAGE_UNITS") * weights.layout.unit_bytes();
        let x = tokens * (8 * widest * 16 + 1) * 16;
        let sums = batch * 8 * tokens * 8 * 8;
        assert!(rings + 896 + x + sums <= call.least_shared_bytes, "{gemv:?} overruns its shared memory for {case}");
        assert!(batch > 0 && batch.is_multiple_of(2), "{gemv:?} for {case}");
        assert!(batch * 8 * parameter(&call, "TOKENS") <= call.threads, "{gemv:?} lacks threads for {case}");
        let one_batch = batch * target.multiprocessors >= weights.tiles();
        assert!(one_batch || parameter(&call, "SPLIT_TILE") == 0, "{gemv:?} for {case}");
    });
}

#[test]
fn the_gemv_counts_on_a_neighbour_only_where_shared_memory_has_room_for_one() {
    let mut late_fills = 0;
    sweep(&[1], |target, product| {
        let gemv = Gemv::choose(target, &product.weights, None, 1).unwrap();
        if !gemv.streams() {
            let (call, hopper) = (gemv.call(target, product, None, None, [None, None]), target.arch == 90);
            assert_eq!(parameter(&call, "SHARES_SM"), usize::from(hopper), "{target:?}");
            assert!(hopper || parameter(&call, "LATE_FILL") == 0, "{target:?}");
            late_fills += parameter(&call, "LATE_FILL");
        }
    });
    assert!(late_fills > 0);
}

#[test]
fn a_gemm_always_fits() {
    sweep(&[8, 17, 64, 65, 129, 257, 4096, 65_536], |target, product| {
        let (weights, tokens) = (&product.weights, product.tokens);
        let case = format_args!("{tokens} tokens, {weights:?}, {target:?}");
        let slices = tiles::slices(target, weights, tokens, false);
        let gemm = tiles::choose(target, weights, tokens, slices).unwrap_or_else(|_| panic!("no GEMM for {case}"));
        let mut planner = Planner::new(target, 0, &[], &[]);
        gemm.plan(&mut planner, product);
        let calls = planner.finish().calls;
        assert!(calls.iter().all(|call| call.least_shared_bytes <= target.shared_per_block), "{gemm:?} for {case}");
        assert!(calls.iter().all(|call| call.grid[1] <= 65535), "{gemm:?} for {case}");
        assert!(parameter(&calls[0], "STAGES") >= 2, "{gemm:?} for {case}");
        if target.warpgroup_mma {
            check_hopper(&calls[0], tokens, &format_args!("{gemm:?} for {case}"));
        }
    });
}

/// The rules of clusters and tensor maps, neither of which the emulator has.
fn check_hopper(call: &Call, tokens: usize, case: &std::fmt::Arguments<'_>) {
    let [units, slices, splits, piece_tokens, token_blocks, early] =
        ["units", "slices", "splits", "piece_tokens", "token_blocks", "early_stages"]
            .map(|name| integers(call, name)[0]);
    let cuts = integers(call, "cuts");
    let down = parameter(call, "CLUSTER") / parameter(call, "CLUSTER_ACROSS");
    assert!(cuts[0] == 0 && cuts[slices] == units && cuts[..=slices].is_sorted_by(|a, b| a < b), "{case}");
    assert!(token_blocks.is_multiple_of(down) && early <= parameter(call, "STAGES"), "{case}");
    assert!(splits <= slices && piece_tokens <= parameter(call, "TOKENS"), "{case}");
    assert_eq!(tokens.div_ceil(piece_tokens), token_blocks, "{case}");
    assert!(call.grid[0].is_multiple_of(parameter(call, "CLUSTER")), "{case}");
    let [Some(Arg::TensorMap { map: x, .. }), Some(Arg::TensorMap { map: weights, .. })] =
        ["x", "weights"].map(|name| call.argument(name))
    else {
        panic!("x and the weights are no tensor maps");
    };
    for (map, element) in [(x, 2), (weights, 8)] {
        assert!(map.tile.iter().all(|size| (1..=256).contains(size)), "{map:?} of {case}");
        assert!((map.tile[0] * element).is_multiple_of(16), "{map:?} of {case}");
        assert!(map.strides.iter().all(|stride| stride.is_multiple_of(16)), "{map:?} of {case}");
    }
    // The barrier of a stage waits for exactly these bytes, and the next stage's copy starts right after them.
    let unit_stages = if parameter(call, "BITS") == 16 { 2 } else { 1 };
    let stage = parameter(call, "WARPS") * parameter(call, "WARP_TILES") * parameter(call, "UNIT_BYTES") / unit_stages;
    assert_eq!(8 * weights.tile.iter().product::<u32>() as usize * down, stage, "{case}");
    assert!(stage.is_multiple_of(128), "{case}");
    // Beside an output tile, a stage of the weights goes with two of x.
    let staged = parameter(call, "STAGED_OUTPUT");
    let output = staged * parameter(call, "TOKENS") * parameter(call, "WARPS") * parameter(call, "WARP_TILES") * 32;
    let ring = (parameter(call, "STAGES") >> staged) * (parameter(call, "TOKENS") * 256 / unit_stages + stage + 32);
    assert!(ring + output + 16 <= 227 << 10, "{case}");
    let has_storers = call.threads == (parameter(call, "WARPS") + 4) * 32;
    assert!(staged == 0 || has_storers && splits == 1 && integers(call, "width")[0].is_multiple_of(8), "{case}");
}

#[test]
fn dense_clusters_of_four_are_taken_only_for_one_wave() {
    let target = targets().find(|target| target.multiprocessors == 132).unwrap();
    let cluster = |rows, tokens| {
        let weights = Packed { address: 0, layout: layouts()[0], k: 3584, rows };
        tiles::choose(&target, &weights, tokens, 8).unwrap().cluster
    };
    assert_eq!([cluster(4608, 512), cluster(3584, 512), cluster(3584, 2048)], [[4, 1], [2, 2], [2, 1]]);
}

#[test]
fn the_largest_portable_tile_fits_a_consumer_card() {
    let target = targets().find(|target| target.arch == 89).unwrap();
    let weights = Packed { address: 0, layout: Layout { bits: 4, block: 32, ..layouts()[0] }, k: 4096, rows: 24576 };
    let gemm = tiles::choose(&target, &weights, 2048, 1).unwrap();
    assert_eq!((gemm.tokens, gemm.tiles()), (128, 16));
}

#[test]
fn a_long_step_on_hopper_takes_the_widest_tile_that_its_sums_allow() {
    let target = targets().find(|target| target.multiprocessors == 132).unwrap();
    let weights = Packed { address: 0, layout: Layout { bits: 4, block: 32, ..layouts()[0] }, k: 1184, rows: 4096 };
    let tile = |tokens, slices| tiles::choose(&target, &weights, tokens, slices).unwrap().tokens;
    assert_eq!([tile(1000, 1), tile(760, 8)], [256, 192]);
}

/// The shapes are those of the GPU's tests in `test_matmul_nbits.py`.
#[test]
fn wide_tiles_go_through_shared_memory_if_their_rows_end_in_whole_vectors() {
    let target = targets().find(|target| target.multiprocessors == 132).unwrap();
    let staged = |k, rows, slices| {
        let weights = Packed { address: 0, layout: Layout { bits: 4, block: 32, ..layouts()[0] }, k, rows };
        let mut planner = Planner::new(&target, 0, &[], &[]);
        tiles::choose(&target, &weights, 3000, slices).unwrap().plan(&mut planner, &product(weights, 3000));
        parameter(&planner.finish().calls[0], "STAGED_OUTPUT")
    };
    assert_eq!([staged(1184, 8200, 1), staged(1184, 8198, 1)], [1, 0]);
    assert_eq!([1, 8].map(|slices| [staged(4088, 8184, slices), staged(4092, 4088, slices)]), [[1; 2]; 2]);
}
