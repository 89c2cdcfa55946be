//! Large steps under `activations=int8`: the kernels of `kernels/int8/`.

use anyhow::Result;
use nibble_device::{KernelSpec, TensorMap};
use nibble_graph::{DataType, Linear};

use super::Product;
use super::gemm::{Gemm, SPARE_SHARED, band_tokens};
use super::layout::{Packed, TILE_ROWS, UNIT_INPUTS};
use crate::norm::{Gain, row_threads};
use crate::{Buffer, Call, Place, Planner, Target, WeightStore, c_type};

/// In smaller steps the 16-bit kernels are as fast, since they can split K.
pub(super) const LEAST_TOKENS: usize = 257;
/// A matrix with this many rows is taken for an output head, whose errors would go straight into the logits.
const HEAD_ROWS: usize = 32_000;
/// The longest row whose exact sum fits 32 bits.
const MOST_INPUTS: usize = 1 << 17;
/// The vectors of 16 channels that a thread of `kernels/int8/quantize.cu` has registers for.
const MOST_KEPT: usize = 3;
/// The widest row that is normalised in shared memory on its way to 8 bits.
const MOST_NORMALIZED: usize = 16_384;
/// The `Shared` of that file.
const SHARED_BYTES: usize = 96;

/// Works out the rows' scales, if large steps of this product are to run in 8 bits.
pub(super) fn row_scales(store: &mut WeightStore, linear: &Linear, weights: &Packed) -> Result<Option<Place>> {
    let is_int4 = weights.layout.bits == 4 && !weights.layout.fp4;
    let is_head = linear.parts.iter().any(|part| part.n >= HEAD_ROWS);
    if !store.target().int8_activations || !is_int4 || is_head || weights.k > MOST_INPUTS {
        return Ok(None);
    }
    let place = Place::from(Buffer::Constant(store.zeroed(weights.tiles() * TILE_ROWS * 8)?));
    let call = Call::new(weights.layout.kernel("int8/row_scales.cu", "row_scales"), [weights.tiles(), 1, 1], 32);
    let call = call.reads_vectors("weights", weights.place()).writes_vectors("row_scales", place);
    store.launch(&call.int("k", weights.k))?;
    Ok(Some(place))
}

/// Whether [`plan`] can take on the norm of x.
pub(super) fn can_normalize(weights: &Packed) -> bool {
    weights.k.is_multiple_of(8) && weights.k <= MOST_NORMALIZED
}

/// No shape has other bits than another.
fn choose(target: &Target, weights: &Packed, tokens: usize) -> Gemm {
    /// Fetching a unit of the weights takes about as long as multiplying it by this many more tokens.
    const WEIGHT_TOKENS: usize = 64;
    let portable = Gemm { tokens: 128, warps: 8, warp_tiles: 2, slices: 1, splits: 1, cluster: [1, 1] };
    if !target.warpgroup_mma {
        return portable;
    }
    let in_pairs = weights.tiles().div_ceil(8).is_multiple_of(2) && target.multiprocessors.is_multiple_of(2);
    let with = |tokens| Gemm { tokens, warp_tiles: 1, cluster: [1 + usize::from(in_pairs), 1], ..portable };
    let time =
        |gemm: Gemm| gemm.pieces(weights, tokens).div_ceil(target.multiprocessors) * (gemm.tokens + WEIGHT_TOKENS);
    [192, 128].map(with).into_iter().fold(with(256), |best, other| if time(other) < time(best) { other } else { best })
}

/// What `kernels/int8/quantize.cu` makes of x.
struct Tokens {
    codes: Place,
    scales: Place,
    dominants: Place,
}

/// Rounds x, after its norm if there is a `gain`.
fn round_tokens(planner: &mut Planner<'_>, product: &Product, gain: Option<Gain>) -> Result<Tokens> {
    let (weights, tokens) = (&product.weights, product.tokens);
    let codes = planner.scratch(DataType::U8, &[tokens, weights.units() * UNIT_INPUTS]).address()?;
    let scales = planner.scratch(DataType::F32, &[tokens]).address()?;
    let dominants = planner.scratch(DataType::F32, &[tokens, 2]).address()?;
    let threads = row_threads(weights.k);
    let name = if gain.is_some() { "norm_quantize_int8" } else { "quantize_int8" };
    let kernel = KernelSpec::new("int8/quantize.cu", name)
        .with("ELEMENT", c_type(weights.layout.dtype))
        .with("KEPT", weights.k.div_ceil(16 * threads).min(MOST_KEPT))
        .with("NORM", gain.is_some());
    planner.launch(
        Call::new(kernel, [tokens, 1, 1], threads)
            .shared_at_least(gain.map_or(0, |_| SHARED_BYTES + 2 * weights.k))
            .traffic(3 * tokens * weights.k)
            .reads_vectors("x", product.x)
            .long("x_stride", product.x_stride / 8)
            .writes_vectors("codes", codes)
            .writes_vectors("scales", scales)
            .writes_vectors("dominants", dominants)
            .int("k", weights.k)
            .reads_vectors("gain", gain.map(|gain| gain.place))
            .float("inverse_width", 1.0 / weights.k as f32)
            .float("epsilon", gain.map_or(0.0, |gain| gain.epsilon)),
    );
    Ok(Tokens { codes, scales, dominants })
}

/// Writes the weights as bytes, which last for this product alone.
fn round_weights(planner: &mut Planner<'_>, weights: &Packed, row_scales: Place) -> Result<Place> {
    let units = weights.tiles() * weights.units();
    let bytes = planner.scratch(DataType::U8, &[units, TILE_ROWS, UNIT_INPUTS]).address()?;
    let blocks = units.div_ceil(8).min(2 * planner.target.multiprocessors);
    planner.launch(
        Call::new(weights.layout.kernel("int8/weights.cu", "weights_int8"), [blocks, 1, 1], 256)
            .traffic(weights.bytes() + units * TILE_ROWS * UNIT_INPUTS)
            .reads_vectors("weights", weights.place())
            .reads_vectors("row_scales", row_scales)
            .writes_vectors("bytes", bytes)
            .int("k", weights.k)
            .int("tiles", weights.tiles()),
    );
    Ok(bytes)
}

/// Rounds both operands, x after its norm if there is a `gain`, and multiplies them.
pub(super) fn plan(planner: &mut Planner<'_>, product: &Product, gain: Option<Gain>, row_scales: Place) -> Result<()> {
    let (target, weights, tokens) = (planner.target, &product.weights, product.tokens);
    let Tokens { codes, scales, dominants } = round_tokens(planner, product, gain)?;
    let bytes = round_weights(planner, weights, row_scales)?;

    let gemm = choose(target, weights, tokens);
    let pieces = gemm.pieces(weights, tokens);
    let call = if target.warpgroup_mma {
        let staged = product.can_stage();
        let room = target.shared_per_block - SPARE_SHARED - if staged { gemm.output_bytes() } else { 0 };
        let stages = room / ((gemm.tokens + gemm.tiles() * TILE_ROWS) * UNIT_INPUTS);
        let kernel = gemm.kernel(product, "int8/gemm_wgmma.cu", "gemm_int8_wgmma");
        let kernel = kernel.with("STAGES", stages).with("STAGED_OUTPUT", u8::from(staged));
        // A swizzled map counts in 16 bits.
        let map = |row_bytes: usize, rows: usize, matrices: usize, tile: [usize; 2]| TensorMap {
            swizzled: true,
            dims: [row_bytes / 2, rows, matrices].map(|size| size as u64),
            strides: [row_bytes, rows * row_bytes].map(|stride| stride as u64),
            tile: [UNIT_INPUTS / 2, tile[0], tile[1]].map(|size| size as u32),
        };
        let weight_map = map(UNIT_INPUTS, weights.units() * TILE_ROWS, weights.tiles(), [TILE_ROWS, gemm.tiles()]);
        Call::new(kernel, [pieces.min(target.multiprocessors), 1, 1], gemm.warps * 32 + 128)
            .tensor_map("x", codes, map(weights.units() * UNIT_INPUTS, tokens, 1, [gemm.piece_tokens(tokens), 1]))
            .tensor_map("weights", bytes, weight_map)
    } else {
        let kernel = gemm.kernel(product, "int8/gemm.cu", "gemm_int8").with("STAGES", 2);
        Call::new(kernel, [pieces, 1, 1], gemm.warps * 32).reads_vectors("x", codes).reads_vectors("weights", bytes)
    };
    let band = band_tokens(target, weights.k, weights.rows * weights.k);
    planner.launch(gemm.append_work(call, product, band, None).nested("scales", |call| {
        call.reads_vectors("tokens", scales).reads_vectors("dominants", dominants).reads_vectors("rows", row_scales)
    }));
    Ok(())
}
