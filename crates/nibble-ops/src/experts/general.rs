//! Experts whose weights stay as the model stores them: `kernels/experts/general.cu`.

use anyhow::Result;
use nibble_device::KernelSpec;
use nibble_graph::nodes::{Experts, Projection};
use nibble_graph::{Coding, DataType, Graph, ValueId};

use super::router::Sorted;
use super::{Epilogue, Rows, Step};
use crate::stored::Uploaded;
use crate::{Call, Place, Planner, WeightStore, c_type};

const WARPS: usize = 8;
const GROUP_ROWS: usize = 8;

pub(super) struct General {
    gate: Part,
    up: Option<Part>,
    down: Part,
    epilogue: Epilogue,
}

struct Part {
    weights: Uploaded,
    scale_type: DataType,
    bias: Option<Place>,
    global_scales: Option<Place>,
    first: usize,
    spacing: usize,
}

impl Part {
    fn load(store: &mut WeightStore, graph: &Graph<'_>, projection: Projection) -> Result<Self> {
        let Projection { weights, bias, global_scales, first, spacing } = projection;
        let mut keep = |id: Option<ValueId>| id.map(|id| store.plain(graph, id)?.address()).transpose();
        let (bias, global_scales) = (keep(bias)?, keep(global_scales)?);
        let scale_type = weights.scales.map_or(DataType::F32, |id| graph[id].dtype);
        Ok(Self { weights: Uploaded::kept(store, graph, weights)?, scale_type, bias, global_scales, first, spacing })
    }

    fn append(&self, name: &'static str, call: Call) -> Call {
        call.nested(name, |call| {
            let call = self.weights.append("weights", call);
            call.reads("bias", self.bias).int("first", self.first).int("spacing", self.spacing)
        })
    }
}

impl General {
    pub fn load(store: &mut WeightStore, graph: &Graph<'_>, node: &Experts) -> Result<Self> {
        let mut load = |projection| Part::load(store, graph, projection);
        let (gate, up) = (load(node.routed.gate)?, node.routed.up.map(&mut load).transpose()?);
        Ok(Self { gate, up, down: load(node.routed.down)?, epilogue: Epilogue::of(node) })
    }

    pub fn plan(&self, planner: &mut Planner<'_>, step: &Step) -> Result<()> {
        let sorted = Sorted::plan(planner, step, GROUP_ROWS)?;
        let inner = sorted.pairs.scratch(planner, step.dtype, step.inner)?;
        let outputs = sorted.pairs.scratch(planner, step.dtype, step.hidden)?;
        let mut project =
            |parts: [&Part; 2], epilogue: Epilogue, sources: Option<Place>, x: Rows, y: Rows, width: usize| {
                let [gate, up] = parts;
                let coding = gate.weights.stored.coding;
                let codes = match coding {
                    Coding::Floats { .. } => "kFloats",
                    Coding::Integers { .. } => "kIntegers",
                    Coding::Mxfp4 => "kMxfp4",
                    Coding::Nvfp4 => "kNvfp4",
                };
                let kernel = KernelSpec::new("experts/general.cu", "experts_general")
                    .with("ELEMENT", c_type(step.dtype))
                    .with("BITS", coding.bits())
                    .with("CODES", codes)
                    .with("SCALE", c_type(gate.scale_type));
                let grid = [sorted.most_groups, width.div_ceil(WARPS).min(u16::MAX.into()), 1];
                let call = Call { releases_after_wait: true, ..Call::new(epilogue.define(kernel), grid, WARPS * 32) };
                planner.launch(
                    epilogue
                        .append(up.append("up", gate.append("gate", call)).reads("global_scales", gate.global_scales))
                        .reads_vectors("groups", sorted.groups)
                        .reads("sources", sources)
                        .reads("x", x.0)
                        .writes("y", y.0)
                        .long("x_stride", x.1)
                        .long("y_stride", y.1)
                        .int("k", gate.weights.stored.k)
                        .int("width", width),
                );
            };
        let parts = [&self.gate, self.up.as_ref().unwrap_or(&self.gate)];
        project(parts, self.epilogue, Some(sorted.sources), step.x, inner, step.inner);
        project([&self.down; 2], Epilogue::NONE, None, inner, outputs, step.hidden);
        planner.launch(sorted.pairs.combine(step, outputs));
        Ok(())
    }
}
