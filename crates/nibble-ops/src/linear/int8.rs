//! Large steps under `activations=int8`: the kernels of `kernels/int8/`, which read the same packed weights.

use anyhow::Result;
use nibble_device::{KernelSpec, TensorMap};
use nibble_graph::{DataType, Linear};

use super::Product;
use super::gemm::Gemm;
use super::layout::{Packed, TILE_ROWS, UNIT_INPUTS};
use crate::norm::{Gain, row_threads};
use crate::{Buffer, Call, Place, Planner, Target, WeightStore, c_type};

/// In smaller steps the 16-bit kernels are as fast, since they can split K.
pub(super) const LEAST_TOKENS: usize = 257;
/// A matrix with this many rows is taken for an output head, whose errors would go straight into the logits.
const HEAD_ROWS: usize = 32_000;
/// The widest row that is normalised in shared memory on its way to 8 bits.
const MOST_NORMALIZED: usize = 16_384;
/// The `Squares` of `kernels/norm/rms.cuh`.
const SQUARES_BYTES: usize = 32;

/// Works out the rows' scales, if large steps of this product are to run in 8 bits.
pub(super) fn row_scales(store: &mut WeightStore, linear: &Linear, weights: &Packed) -> Result<Option<Place>> {
    let is_int4 = weights.layout.bits == 4 && !weights.layout.fp4;
    if !store.target().int8_activations || !is_int4 || linear.parts.iter().any(|part| part.n >= HEAD_ROWS) {
        return Ok(None);
    }
    let place = Place::from(Buffer::Constant(store.zeroed(weights.tiles() * TILE_ROWS * 8)?));
    let call = Call::new(weights.layout.kernel("int8/row_scales.cu", "row_scales"), [weights.tiles(), 1, 1], 32);
    let call = call.reads_vectors("weights", weights.place()).writes_vectors("row_scales", place);
    store.launch(&call.int("units", weights.units()))?;
    Ok(Some(place))
}

/// Whether [`plan`] can take on the norm of x.
pub(super) fn can_normalize(weights: &Packed) -> bool {
    weights.k.is_multiple_of(8) && weights.k <= MOST_NORMALIZED
}

/// No shape has other bits than another.
fn choose(target: &Target, weights: &Packed, tokens: usize) -> Gemm {
    /// Turning a unit's codes into bytes takes about as long as multiplying it by this many tokens.
    const CONVERSION_TOKENS: usize = 64;
    let portable = Gemm { tokens: 128, warps: 8, warp_tiles: 2, slices: 1, splits: 1, cluster: [1, 1] };
    if !target.warpgroup_mma {
        return portable;
    }
    let in_pairs = weights.tiles().div_ceil(8).is_multiple_of(2) && target.multiprocessors.is_multiple_of(2);
    let with = |tokens| Gemm { tokens, warp_tiles: 1, cluster: [1 + usize::from(in_pairs), 1], ..portable };
    let time =
        |gemm: Gemm| gemm.pieces(weights, tokens).div_ceil(target.multiprocessors) * (gemm.tokens + CONVERSION_TOKENS);
    [192, 128].map(with).into_iter().fold(with(256), |best, other| if time(other) < time(best) { other } else { best })
}

/// Rounds x, after its norm if there is a `gain`, and multiplies it.
pub(super) fn plan(planner: &mut Planner<'_>, product: &Product, gain: Option<Gain>, row_scales: Place) -> Result<()> {
    let (target, weights, tokens) = (planner.target, &product.weights, product.tokens);
    let gemm = choose(target, weights, tokens);
    let piece_tokens = tokens.div_ceil(gemm.token_blocks(tokens)).next_multiple_of(16);
    let (padded_tokens, row_bytes) = (piece_tokens * gemm.token_blocks(tokens), weights.units() * UNIT_INPUTS);
    let codes = planner.scratch(DataType::U8, &[padded_tokens, row_bytes]).address()?;
    let scales = planner.scratch(DataType::F32, &[weights.units(), padded_tokens]).address()?;

    let name = if gain.is_some() { "norm_quantize_int8" } else { "quantize_int8" };
    let kernel = KernelSpec::new("int8/quantize.cu", name)
        .with("ELEMENT", c_type(weights.layout.dtype))
        .with("NORM", gain.is_some());
    planner.launch(
        Call::new(kernel, [tokens, 1, 1], row_threads(weights.k))
            .shared_at_least(gain.map_or(0, |_| SQUARES_BYTES + 2 * weights.k))
            .traffic(3 * tokens * weights.k)
            .reads_vectors("x", product.x)
            .long("x_stride", product.x_stride / 8)
            .writes_vectors("codes", codes)
            .writes_vectors("scales", scales)
            .int("k", weights.k)
            .int("padded_tokens", padded_tokens)
            .reads_vectors("gain", gain.map(|gain| gain.place))
            .float("inverse_width", 1.0 / weights.k as f32)
            .float("epsilon", gain.map_or(0.0, |gain| gain.epsilon)),
    );

    let pieces = gemm.pieces(weights, tokens);
    let call = if target.warpgroup_mma {
        let kernel = gemm.kernel(product, "int8/gemm_wgmma.cu", "gemm_int8_wgmma").with("STAGES", 5);
        // A swizzled map counts in 16 bits.
        let map = TensorMap {
            swizzled: true,
            dims: [row_bytes / 2, padded_tokens, 1].map(|size| size as u64).into(),
            strides: [row_bytes, padded_tokens * row_bytes].map(|stride| stride as u64).into(),
            tile: vec![64, piece_tokens as u32, 1],
        };
        Call::new(kernel, [pieces.min(target.multiprocessors), 1, 1], gemm.warps * 32 + 128)
            .tensor_map("x", codes, map)
            .tensor_map("weights", weights.place(), weights.unit_map(1, gemm.tiles()))
    } else {
        let kernel = gemm.kernel(product, "int8/gemm.cu", "gemm_int8").with("STAGES", 2);
        Call::new(kernel, [pieces, 1, 1], gemm.warps * 32).reads_vectors("x", codes)
    };
    planner.launch(gemm.append_work(call, product, piece_tokens, None).nested("scales", |call| {
        call.reads_vectors("tokens", scales).reads_vectors("rows", row_scales).int("padded_tokens", padded_tokens)
    }));
    Ok(())
}
