//! Brings the experts' constants into the packed layout: `kernels/experts/projection.cuh`.

use std::borrow::Cow;

use anyhow::{Result, ensure};
use nibble_device::KernelSpec;
use nibble_graph::nodes::{Experts, Mlp, Projection};
use nibble_graph::{Coding, DataType, Graph};

use super::Epilogue;
use crate::linear::{Layout, Packed, Spaced, repack};
use crate::store::constant;
use crate::stored::{Uploaded, arrays};
use crate::{Buffer, Call, Place, WeightStore};

pub(super) struct PackedMlp {
    pub up: PackedProjection,
    pub down: PackedProjection,
}

pub(super) struct PackedProjection {
    /// The first expert's matrix. The others' follow it.
    pub matrix: Packed,
    pub experts: usize,
    bias: Option<Place>,
    scales: Option<Place>,
    pub epilogue: Epilogue,
}

/// Experts that the file stores together, as the one or two parts whose rows take turns in their packed matrices.
struct Stack {
    first_expert: usize,
    experts: usize,
    parts: Vec<Projection>,
}

impl PackedMlp {
    pub fn load(store: &mut WeightStore, graph: &Graph<'_>, node: &Experts) -> Result<Self> {
        let (form, dtype) = (node.form, graph[node.x].dtype);
        let stacks = |parts: fn(Mlp) -> Vec<Projection>| {
            let routed = Stack { first_expert: 0, experts: form.count, parts: parts(node.routed) };
            let shared =
                node.shared.map(|shared| Stack { first_expert: form.count, experts: 1, parts: parts(shared.mlp) });
            [routed].into_iter().chain(shared).collect::<Vec<_>>()
        };
        let [up, down] = [stacks(|mlp| [mlp.gate].into_iter().chain(mlp.up).collect()), stacks(|mlp| vec![mlp.down])];
        Ok(Self {
            up: PackedProjection::load(store, graph, dtype, &up, form.inner, Epilogue::of(node))?,
            down: PackedProjection::load(store, graph, dtype, &down, form.hidden, Epilogue::NONE)?,
        })
    }
}

impl PackedProjection {
    /// Each part gives `width` rows.
    fn load(
        store: &mut WeightStore,
        graph: &Graph<'_>,
        dtype: DataType,
        stacks: &[Stack],
        width: usize,
        epilogue: Epilogue,
    ) -> Result<Self> {
        let (first, spacing) = (stacks[0].parts[0].weights, stacks[0].parts.len());
        let zero_points = stacks.iter().flat_map(|stack| &stack.parts).any(|part| part.weights.zero_points.is_some());
        let layout = Layout::new(dtype, first.coding, zero_points);
        let experts: usize = stacks.iter().map(|stack| stack.experts).sum();
        let mut matrix = Packed { address: 0, layout, k: first.k, rows: width * spacing };
        matrix.address = store.zeroed(experts * matrix.bytes())?;

        let mut scales = None;
        for stack in stacks {
            let to = Packed { address: matrix.address + (stack.first_expert * matrix.bytes()) as u64, ..matrix };
            let mut last: Option<Uploaded> = None;
            for (index, part) in stack.parts.iter().enumerate() {
                let uploaded = match last.filter(|last| last.stored == part.weights) {
                    Some(same) => same,
                    None => {
                        let [codes, block_scales, zero_points] = arrays(graph, &part.weights);
                        let (block_scales, factors) = fit_fp4_scales(graph, part, dtype, block_scales)?;
                        scales = factors.map(|factors| store.upload(bytemuck::cast_slice(&factors))).transpose()?;
                        Uploaded::staged(store, part.weights, [codes, &block_scales, zero_points])?
                    }
                };
                let rows = [Spaced { first: part.first, spacing: part.spacing }, Spaced { first: index, spacing }];
                repack(store, &uploaded, &to, rows, width, stack.experts)?;
                last = Some(uploaded);
            }
        }
        let bias = pack_bias(graph, stacks, experts, width)?.map(|bias| store.upload(&bias)).transpose()?;
        let [bias, scales] = [bias, scales].map(|address| address.map(|address| Buffer::Constant(address).into()));
        Ok(Self { matrix, experts, bias, scales, epilogue })
    }

    /// A kernel for this projection, named as in `int4_experts_gemm`.
    pub fn kernel(&self, source: &'static str, name: &str) -> KernelSpec {
        self.epilogue.define(self.matrix.layout.kernel(source, name))
    }

    pub fn append(&self, call: Call) -> Call {
        self.append_as("projection", call)
    }

    pub fn append_as(&self, name: &'static str, call: Call) -> Call {
        call.nested(name, |call| {
            let call = call.reads("weights", self.matrix.place()).reads("bias", self.bias).reads("scales", self.scales);
            let call = self.epilogue.append(call);
            call.int("tiles", self.matrix.tiles()).int("units", self.matrix.units()).int("k", self.matrix.k)
        })
    }
}

/// The biases by expert and packed row; `None` if all are zero, as in most exports.
fn pack_bias(graph: &Graph<'_>, stacks: &[Stack], experts: usize, width: usize) -> Result<Option<Vec<u8>>> {
    let spacing = stacks[0].parts.len();
    let mut packed = vec![[0; 2]; experts * width * spacing];
    for stack in stacks {
        for (index, part) in stack.parts.iter().enumerate() {
            let Some(bias) = part.bias else { continue };
            let stored = constant(graph, bias)?.bytes.as_chunks().0.chunks(part.weights.rows);
            for (from, to) in stored.zip(packed.chunks_mut(width * spacing).skip(stack.first_expert)) {
                let from = from[part.first..].iter().step_by(part.spacing);
                from.zip(to[index..].iter_mut().step_by(spacing)).for_each(|(from, to)| *to = *from);
            }
        }
    }
    Ok(packed.iter().any(|&bias| bias != [0; 2]).then(|| packed.into_flattened()))
}

/// One for each expert, if its weights are FP4.
type Factors = Option<Vec<f32>>;

/// The block scales as `kernels/linear/fp4.cuh` wants them, and each expert's factor for the rest. Other weights keep their
/// scales and have no factors.
fn fit_fp4_scales<'s>(
    graph: &Graph<'_>,
    part: &Projection,
    dtype: DataType,
    scales: &'s [u8],
) -> Result<(Cow<'s, [u8]>, Factors)> {
    let Some(global_scales) = part.global_scales else { return Ok((scales.into(), None)) };
    let mut factors: Vec<f32> =
        constant(graph, global_scales)?.bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    let nan_bits = if part.weights.coding == Coding::Nvfp4 { 0x7f } else { 0xff };
    let any_nan = scales.iter().fold(false, |any, scale| any | (scale & nan_bits == nan_bits));
    ensure!(!any_nan, "the FP4 scales '{}' hold NaN", part.weights.scales.map_or("", |id| &graph[id].name));
    if part.weights.coding == Coding::Nvfp4 {
        factors.iter_mut().for_each(|factor| *factor *= 256.0);
        return Ok((scales.into(), Some(factors)));
    }
    // An MXFP4 scale is 2^(byte - 127). Each expert's largest gets T's largest exponent, which makes it count as 2.
    let top: u8 = if dtype == DataType::F16 { 30 } else { 254 };
    let mut exponents = Vec::with_capacity(scales.len());
    for (of_expert, factor) in scales.chunks(scales.len() / factors.len()).zip(&mut factors) {
        let largest = of_expert.iter().copied().max().unwrap_or(0);
        exponents.extend(of_expert.iter().map(|scale| top.saturating_sub(largest - scale)));
        *factor = (f64::from(*factor) * 2f64.powi(i32::from(largest) - 128)) as f32;
    }
    Ok((exponents.into(), Some(factors)))
}
