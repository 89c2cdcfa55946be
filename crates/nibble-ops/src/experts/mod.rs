//! The `Experts` node. Routing happens on the device, so the launches depend on the number of tokens alone.

mod batch;
mod front;
mod gemv;
mod general;
mod grouped;
mod pack;
mod phase;
mod router;

use anyhow::{Context, Result, ensure};
use nibble_device::KernelSpec;
use nibble_graph::nodes::{ExpertActivation, Experts};
use nibble_graph::{DataType, Graph, ValueId};

use self::batch::Batch;
use self::gemv::Gemv;
use self::general::General;
use self::pack::PackedMlp;
use self::router::Router;
use crate::norm::Gain;
use crate::strided::{Walk, broadcast_shape};
use crate::{Buffer, Call, Op, Place, Planner, Tensor, WeightStore};

/// A pair's rank among its expert's has 21 bits in `kernels/experts/route.cu`.
const MOST_TOKENS: usize = 1 << 20;

struct ExpertsOp {
    node: Experts,
    dtype: DataType,
    weights: Option<Weights>,
    /// [`Experts::next_norm`], loaded.
    next_norm: Option<(Gain, ValueId)>,
}

enum Weights {
    Packed(Box<PackedMlp>),
    General(Box<General>),
}

/// A matrix on the device, with its row stride in elements.
type Rows = (Place, usize);

/// The operands of one step.
struct Step {
    dtype: DataType,
    tokens: usize,
    hidden: usize,
    inner: usize,
    router: Router,
    x: Rows,
    residual: Option<Rows>,
    y: Place,
}

pub(crate) fn parse(graph: &Graph<'_>, node: &Experts) -> Box<dyn Op> {
    Box::new(ExpertsOp { node: node.clone(), dtype: graph[node.x].dtype, weights: None, next_norm: None })
}

impl Op for ExpertsOp {
    fn load(&mut self, graph: &Graph<'_>, store: &mut WeightStore) -> Result<()> {
        self.weights = Some(if self.node.can_pack(graph) {
            Weights::Packed(Box::new(PackedMlp::load(store, graph, &self.node)?))
        } else {
            Weights::General(Box::new(General::load(store, graph, &self.node)?))
        });
        if let Some((norm, result)) = self.node.next_norm {
            self.next_norm = Some((Gain::load(store, graph, norm)?, result));
        }
        Ok(())
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let (x, hidden) = (planner.input(self.node.x)?, self.node.form.hidden);
        ensure!(
            x.shape.last() == Some(&hidden),
            "the input has shape {:?}, but its last axis must be {hidden}",
            x.shape
        );
        // It stays empty unless a launch applies the norm.
        if let Some((_, result)) = self.next_norm {
            planner.set_output(result, Tensor::new(self.dtype, &[0], Buffer::Value(result).into()));
        }
        match planner.optional(self.node.residual) {
            Some(residual) if residual.shape != x.shape => {
                let mixed = planner.scratch(self.dtype, &x.shape);
                self.mix(planner, x, &mixed, None, None)?;
                let y = planner.output(self.node.y, self.dtype, &broadcast_shape(&[&x.shape, &residual.shape])?);
                planner.launch(Walk::new("Add", &y, &[mixed, residual.clone()])?.call());
                Ok(())
            }
            residual => {
                let y = planner.output(self.node.y, self.dtype, &x.shape);
                self.mix(planner, x, &y, residual, self.next_norm)
            }
        }
    }
}

impl ExpertsOp {
    fn mix(
        &self,
        planner: &mut Planner<'_>,
        x: &Tensor,
        y: &Tensor,
        residual: Option<&Tensor>,
        next_norm: Option<(Gain, ValueId)>,
    ) -> Result<()> {
        let (hidden, inner) = (self.node.form.hidden, self.node.form.inner);
        let tokens = x.count() / hidden;
        ensure!(tokens <= MOST_TOKENS, "the input has {tokens} rows, and the limit is {MOST_TOKENS}");
        let Some(router) = Router::of(planner, &self.node, tokens)? else { return Ok(()) };
        let (x, residual) = (planner.rows(x)?, residual.map(|residual| planner.rows(residual)).transpose()?);
        let step = Step { dtype: self.dtype, tokens, hidden, inner, router, x, residual, y: y.address()? };
        match self.weights.as_ref().context("the weights are not loaded")? {
            Weights::General(general) => general.plan(planner, &step),
            Weights::Packed(mlp) => {
                if let Some(gemv) = Gemv::choose(planner.target, mlp, &step) {
                    gemv.plan(planner, mlp, &step)
                } else if let Some(batch) = Batch::choose(planner.target, mlp, &step) {
                    let norm = next_norm
                        .and_then(|(gain, result)| Some((gain, planner.output(result, self.dtype, &y.shape).place?)));
                    batch.plan(planner, mlp, &step, norm)
                } else {
                    grouped::plan(planner, mlp, &step)
                }
            }
        }
    }
}

/// What follows a projection: the parameters and the `Activation` of `kernels/experts/activation.cuh`.
#[derive(Clone, Copy)]
struct Epilogue {
    activation: ExpertActivation,
    gated: bool,
}

impl Epilogue {
    const NONE: Self = Self { activation: ExpertActivation::Identity, gated: false };

    fn of(node: &Experts) -> Self {
        Self { activation: node.form.activation, gated: node.routed.up.is_some() }
    }

    fn define(self, kernel: KernelSpec) -> KernelSpec {
        let function = match self.activation {
            ExpertActivation::Identity => "kIdentity",
            ExpertActivation::Relu => "kRelu",
            ExpertActivation::Relu2 => "kRelu2",
            ExpertActivation::GeluTanh => "kGeluTanh",
            ExpertActivation::Silu => "kSilu",
            ExpertActivation::Swiglu { limit_after: false, .. } => "kSwiglu",
            ExpertActivation::Swiglu { limit_after: true, .. } => "kSwigluLimitAfter",
        };
        kernel.with("FUNCTION", function).with("HAS_GATE", u8::from(self.gated))
    }

    fn append(self, call: Call) -> Call {
        let (alpha, beta, limit) = match self.activation {
            ExpertActivation::Swiglu { alpha, beta, limit, .. } => (alpha, beta, limit),
            _ => (0.0, 0.0, 0.0),
        };
        call.nested("activation", |call| call.float("alpha", alpha).float("beta", beta).float("limit", limit))
    }
}
