//! RMS norms over the last axis: SimplifiedLayerNormalization and RMSNormalization.

use anyhow::{Context, Result, ensure};
use nibble_device::KernelSpec;
use nibble_graph::{Attributes, DataType, Graph, Node, Norm};

use crate::linear::{MOST_SLICES, UNIT_INPUTS};
use crate::strided::blocks;
use crate::{Call, Op, Place, Planner, Tensor, WeightStore, c_type};

const MOST_WIDTH: usize = 1 << 24;

/// A norm's gain, aligned to 16 bytes, and its epsilon.
#[derive(Clone, Copy)]
pub(crate) struct Gain {
    pub place: Place,
    pub epsilon: f32,
}

impl Gain {
    pub fn load(store: &mut WeightStore, graph: &Graph<'_>, norm: Norm) -> Result<Self> {
        Ok(Self { place: store.plain(graph, norm.gain)?.address()?, epsilon: norm.epsilon })
    }
}

struct RmsNorm {
    epsilon: f32,
}

pub(crate) fn parse(graph: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    let attributes = Attributes::of(node);
    let (epsilon, axis) = (attributes.float("epsilon", 1e-5)?, attributes.int("axis", -1)?);
    ensure!(attributes.int("stash_type", 1)? == 1, "only stash_type=1 (float32) is supported");
    attributes.finish()?;
    let [x, gain] = [0, 1].map(|slot| node.input(slot).map(|id| &graph[id]));
    let (x, gain) = x.zip(gain).context("an input is missing")?;
    let is_last = axis == -1 || x.shape.as_ref().is_some_and(|shape| shape.len() as i64 == axis + 1);
    ensure!(is_last, "only the last axis can be normalised, not axis {axis}");
    ensure!(x.dtype.is_half() || x.dtype == DataType::F32, "{} is not supported", x.dtype);
    ensure!(gain.dtype == x.dtype, "the gain is {} and the input {}; they must be of one type", gain.dtype, x.dtype);
    ensure!(node.output(1).is_none(), "the inverse deviation output is not supported");
    x.last_size().map_or(Ok(()), check_width)?;
    Ok(Box::new(RmsNorm { epsilon }))
}

impl Op for RmsNorm {
    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let (x, gain) = (planner.input(0)?, planner.input(1)?);
        let width = *x.shape.last().context("the input is a scalar")?;
        let gain = planner.repeating_rows(gain, &x.shape, x.shape.len() - 1).with_context(|| {
            format!("the gain has shape {:?}, but the input's last axis is {width}, in {:?}", gain.shape, x.shape)
        })?;
        let y = planner.output(0, x.dtype, &x.shape);
        if x.count() == 0 {
            return Ok(());
        }
        let (place, stride) = planner.rows(&gain)?;
        let mut call = norm_call(planner, x, Gain { place, epsilon: self.epsilon }, y.address()?, width)?;
        if gain.shape[0] > 1 {
            call.kernel = call.kernel.with("GROUPS", 1);
            call = call.int("groups", gain.shape[0]).long("gain_stride", stride);
        }
        planner.launch(call);
        Ok(())
    }
}

fn check_width(width: usize) -> Result<()> {
    ensure!(width <= MOST_WIDTH, "rows have {width} elements, and the limit is {MOST_WIDTH}");
    Ok(())
}

/// Launches a norm of the rows of `x`, which is not empty. `y_stride` is their width, perhaps padded to a multiple of 8.
pub(crate) fn normalize(planner: &mut Planner<'_>, x: &Tensor, gain: Gain, y: Place, y_stride: usize) -> Result<()> {
    let call = norm_call(planner, x, gain, y, y_stride)?;
    planner.launch(call);
    Ok(())
}

/// The threads of a block that normalises a row: a warp for each slice.
pub(crate) fn row_threads(width: usize) -> usize {
    width.div_ceil(UNIT_INPUTS).min(MOST_SLICES) * 32
}

fn norm_call(planner: &mut Planner<'_>, x: &Tensor, gain: Gain, y: Place, y_stride: usize) -> Result<Call> {
    let (place, x_stride) = planner.rows(x)?;
    let width = x.shape[x.shape.len() - 1];
    check_width(width)?;
    let kernel = KernelSpec::new("norm/rms_norm.cu", "rms_norm")
        .with("ELEMENT", c_type(x.dtype))
        .with("VECTORS", u8::from(x.dtype.is_half() && width.is_multiple_of(8)));
    Ok(Call::new(kernel, [blocks(x.count() / width, 1)?, 1, 1], row_threads(width))
        .traffic(2 * x.bytes())
        .reads_vectors("x", place)
        .reads_vectors("gain", gain.place)
        .writes_vectors("y", y)
        .long("x_stride", x_stride)
        .long("y_stride", y_stride)
        .int("width", width)
        .float("inverse_width", 1.0 / width as f32)
        .float("epsilon", gain.epsilon))
}
