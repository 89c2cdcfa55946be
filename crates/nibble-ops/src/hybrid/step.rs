//! The typed node `DeltaLayer`. It encloses the middle of a gated DeltaNet layer, and runs that as one launch of
//! `kernels/hybrid/step.cu` where each sequence has one token, or in a pool at most one.

use std::collections::HashMap;

use anyhow::Result;
use nibble_device::KernelSpec;
use nibble_graph::nodes::{ConvolutionLayout, DeltaForm, DeltaLayer, UnitLength};
use nibble_graph::{Graph, Node, ValueId};

use super::Rows;
use super::batch::Batch;
use crate::group::Group;
use crate::persistent::{self, Kind, Phase};
use crate::{Buffer, Call, Op, Place, Planner, Tensor, c_type};

const THREADS: usize = 512;
/// The channels of a head.
const SIZE: usize = 128;
const MOST_TAPS: usize = 4;

type Values = HashMap<ValueId, Tensor>;

struct DeltaLayerOp {
    group: Group,
    layer: DeltaLayer,
}

pub(crate) fn parse(graph: &Graph<'_>, node: &Node<'_>, layer: &DeltaLayer) -> Result<Box<dyn Op>> {
    Ok(Box::new(DeltaLayerOp { group: Group::parse(graph, node, &layer.members)?, layer: layer.clone() }))
}

struct Sizes {
    batch: usize,
    heads: usize,
    key_heads: usize,
    taps: usize,
}

impl Op for DeltaLayerOp {
    fn needs_known(&self) -> &[usize] {
        &self.group.needs_known
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let values = self.group.plan(planner)?;
        let Some(sizes) = sizes(&self.layer, &values) else { return Ok(()) };
        planner.discard();
        launch(&self.layer, planner, &values, &sizes)
    }
}

/// `None` unless the kernel serves these tensors, which the members have found to suit one another.
fn sizes(layer: &DeltaLayer, values: &Values) -> Option<Sizes> {
    let (past, shape) = (&values[&layer.past], |id| &values[&id].shape[..]);
    let (&[states, heads, SIZE, SIZE], &[.., keys]) = (shape(layer.past), shape(layer.parts[0])) else { return None };
    let (convolution, ragged) = (&layer.convolution, layer.convolution.batching.ragged);
    let batch = ragged.map_or(states, |ragged| values[&ragged.offsets].count() - 1);
    // The axes before the channels, where there is a row for each sequence.
    let leading = match (convolution.layout, ragged) {
        (ConvolutionLayout::Packed, _) => vec![batch],
        (_, Some(_)) => vec![1, batch],
        (_, None) => vec![batch, 1],
    };
    let (&[_, _, taps], key_heads, count) = (shape(layer.convolution.filters), keys / SIZE, batch * heads) else {
        return None;
    };
    let rows = |id: ValueId, width: usize, rows: usize| {
        shape(id).last() == Some(&width) && values[&id].count() == rows * width
    };
    let whole_heads = match &layer.unit_length {
        UnitLength::Divided(reductions) => reductions.iter().all(|&[source, squares]| {
            shape(source)
                .split_last()
                .is_some_and(|(&size, heads)| size == SIZE && shape(squares) == [heads, &[1]].concat())
        }),
        _ => true,
    };
    let widths = [keys, keys, heads * SIZE];
    let served = whole_heads
        && layer.parts.iter().zip(widths).all(|(&id, width)| shape(id).split_last() == Some((&width, &leading)))
        && convolution.batching.window.is_none()
        && (2..=MOST_TAPS).contains(&taps)
        && [layer.gates.a, layer.gates.b].iter().all(|&id| rows(id, heads, batch))
        && [layer.gates.rate, layer.gates.bias].iter().all(|&id| rows(id, heads, 1))
        && shape(layer.norm.gain) == [SIZE]
        && values[&layer.norm.input].count() == count * SIZE
        && shape(layer.norm.shaped_z) == shape(layer.norm.input)
        && (1..=Buffer::COUNTERS / 2).contains(&count)
        && past.is_contiguous()
        && past.place?.offset.is_multiple_of(16);
    served.then_some(Sizes { batch, heads, key_heads, taps })
}

fn launch(layer: &DeltaLayer, planner: &mut Planner<'_>, values: &Values, sizes: &Sizes) -> Result<()> {
    let (&Sizes { batch: count, heads, key_heads, taps }, target) = (sizes, planner.target);
    let batching = &layer.convolution.batching;
    let (outer, tokens) = if batching.ragged.is_some() { (1, count) } else { (count, 1) };
    let batch = Batch::of(planner, batching, outer, tokens)?;
    let (mixed, earlier, past) =
        (&values[&layer.convolution.x], planner.input(layer.convolution.past)?, &values[&layer.past]);
    let (unit, factor) = match layer.unit_length {
        UnitLength::Epsilon => ("Epsilon", None),
        UnitLength::Rounded(factor) => ("Rounded", factor),
        UnitLength::Divided(_) => ("Divided", None),
    };
    let kernel = KernelSpec::new("hybrid/step.cu", "delta_step")
        .with("ELEMENT", c_type(mixed.dtype))
        .with("STATE", c_type(layer.settings.state_type))
        .with("VALUE_MAJOR", matches!(layer.settings.form, DeltaForm::Net { .. }))
        .with("TAPS", taps)
        .with("HEADS", heads)
        .with("KEY_HEADS", key_heads)
        .with("UNIT", unit)
        .with("GATE", c_type(layer.settings.gate_type))
        .with("GATE_MATH", c_type(layer.gates.math))
        .with("RATE", c_type(values[&layer.gates.rate].dtype))
        .with("BIAS", c_type(values[&layer.gates.bias].dtype))
        .with("LOG_RATE", layer.gates.log_rate)
        .with("LOOSE_NORM", layer.norm.loose)
        .with("POOLED", batch.is_pooled());

    let y = planner.output(layer.y, mixed.dtype, &values[&layer.norm.input].shape);
    let recent = planner.output(layer.convolution.present, mixed.dtype, &earlier.shape);
    let present = planner.output(layer.present, layer.settings.state_type, &past.shape);
    let earlier = planner.contiguous_place(earlier)?;
    let (earlier, past) = (batch.past(planner, earlier, &recent)?, batch.past(planner, past.place, &present)?);
    let mut call = Call::new(kernel, [target.multiprocessors, 1, 1], THREADS)
        .shared_at_least(target.half_shared())
        .traffic(2 * (batch.state_traffic(&present) + batch.state_traffic(&recent) + y.bytes()) + mixed.bytes())
        .writes("out", y.place)
        .nested("states", |call| call.writes_vectors("present", present.place).reads_vectors("past", past))
        .writes("recent", recent.place)
        .reads("earlier", earlier);
    call.early_reads.extend([past, earlier].into_iter().flatten().map(|place| place.buffer));
    let by_token =
        if layer.convolution.layout == ConvolutionLayout::Packed { mixed } else { &mixed.permuted(&[0, 2, 1]) };
    let [z, a, b] = [layer.norm.z, layer.gates.a, layer.gates.b].map(|id| &values[&id]);
    for (name, tensor) in [("mixed", by_token), ("z", z), ("a", a), ("b", b)] {
        let matrix = planner.reshape(tensor, &[count, tensor.count() / count])?;
        call = Rows::of(planner, &matrix, 1)?.append_to(name, call);
    }
    let (convolution, gates) = (&layer.convolution, &layer.gates);
    for (name, id) in [
        ("filters", Some(convolution.filters)),
        ("filter_bias", convolution.bias),
        ("query_factor", factor),
        ("gain", Some(layer.norm.gain)),
        ("rate", Some(gates.rate)),
        ("bias", Some(gates.bias)),
    ] {
        call = call.reads(name, id.and_then(|id| values[&id].place));
    }
    let call = call.reads("fault", Place::from(Buffer::Fault)).writes("readers", Place::from(Buffer::Counters));
    let call = call
        .int("count", count * heads)
        .float("scale", layer.settings.query_scale(SIZE))
        .float("epsilon", layer.norm.epsilon);
    let record = batch.append_pool_table(call);
    let kernel = record.kernel.clone().with("SHARES_SM", target.shares_multiprocessors());
    planner.launch(Call { kernel: kernel.with("SHARED_BUDGET", target.half_shared()), ..record.clone() });
    planner.offer(|_| {
        // One look tells for each pair whether it has to be waited for.
        let [mixed, z, a, b] = [mixed, z, a, b].map(|tensor| tensor.place.map(|place| place.buffer));
        let [input, result] = [by_token.place?, y.place?].map(|place| persistent::Rows { place, width: heads * SIZE });
        let phase =
            Phase { replaces: 1, kind: Kind::Delta, record, tokens: count, input, residual: None, result, lead: None };
        (count <= persistent::MOST_TOKENS && mixed == z && a == b).then_some(phase)
    });
    Ok(())
}
