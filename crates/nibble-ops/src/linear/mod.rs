//! The typed node `Linear`: a product with packed constant weights, with its fused prologue and epilogue.

mod gemm;
mod gemv;
mod int8;
mod layout;
mod lookup;
mod pack;
mod phase;
#[cfg(test)]
mod refit;
#[cfg(test)]
mod tests;
mod tiles;

use anyhow::{Context, Result, ensure};
use nibble_device::KernelSpec;
use nibble_graph::nodes::{LinearNode, Operator};
use nibble_graph::{Activation, DataType, Graph, Linear, ValueId};

use self::gemm::Gemm;
use self::gemv::Gemv;
pub(crate) use self::layout::{Layout, MOST_SLICES, Packed, UNIT_INPUTS};
pub(crate) use self::lookup::parse_lookup;
pub(crate) use self::pack::{Spaced, pack, repack, same_weights};
use crate::norm::{Gain, normalize};
use crate::store::Sequence;
use crate::strided::{Walk, broadcast_shape};
use crate::{Buffer, Call, Op, Place, Planner, Target, Tensor, WeightStore};

/// The limit on K, on N and on the number of tokens.
const MOST: usize = 1 << 24;

struct LinearOp {
    node: LinearNode,
    dtype: DataType,
    loaded: Option<Loaded>,
}

/// The weights and the bias of one product.
#[derive(Clone, Copy)]
struct Matrix {
    weights: Packed,
    bias: Option<Place>,
}

impl Matrix {
    fn load(store: &mut WeightStore, graph: &Graph<'_>, linear: &Linear, dtype: DataType) -> Result<Self> {
        let weights = store.packed(graph, linear, dtype)?;
        Ok(Self { weights, bias: pack::pack_bias(store, graph, linear, weights.rows)? })
    }
}

struct Loaded {
    main: Matrix,
    side: Option<Matrix>,
    gain: Option<Gain>,
    /// Of [`LinearNode::next_norm`].
    next_gain: Option<Gain>,
    /// Present if large steps run in 8 bits.
    row_scales: Option<Place>,
    sequence: Sequence,
    position: usize,
}

/// What every matmul kernel is told.
struct Product {
    weights: Packed,
    tokens: usize,
    x: Place,
    x_stride: usize,
    y: Place,
    width: usize,
    gate: Option<Activation>,
    bias: Option<Place>,
    /// Where a kernel that normalises x leaves a copy of that.
    normalized: Option<Place>,
    /// With its row stride in elements.
    residual: Option<(Place, usize)>,
    /// A norm of `y` for the launch that adds split slices, and where its result goes.
    next_norm: Option<(Gain, Place)>,
}

pub(crate) fn parse(graph: &Graph<'_>, node: &LinearNode) -> Result<Box<dyn Op>> {
    let dtype = graph[node.y].dtype;
    check(&node.linear, dtype)?;
    Ok(Box::new(LinearOp { node: node.clone(), dtype, loaded: None }))
}

/// Fails unless weights of this size can be packed for outputs of this type.
fn check(linear: &Linear, dtype: DataType) -> Result<()> {
    ensure!(dtype.is_half(), "packed weights serve float16 and bfloat16, not {dtype}");
    let rows: usize = linear.parts.iter().map(|part| part.n).sum();
    ensure!(linear.k > 0 && linear.parts.iter().all(|part| part.n > 0), "the weights are empty");
    ensure!(linear.k <= MOST && rows <= MOST, "the weights are {rows} x {}, and the limit is {MOST} a side", linear.k);
    Ok(())
}

impl Op for LinearOp {
    fn load(&mut self, graph: &Graph<'_>, store: &mut WeightStore) -> Result<()> {
        let main = Matrix::load(store, graph, &self.node.linear, self.dtype)?;
        let side =
            self.node.linear.side.as_ref().map(|side| Matrix::load(store, graph, side, self.dtype)).transpose()?;
        let mut load = |norm| Gain::load(store, graph, norm);
        let gain = self.node.linear.norm.map(&mut load).transpose()?;
        let next_gain = self.node.next_norm.map(|(norm, _)| load(norm)).transpose()?;
        let (sequence, position) = store.enlist(main.weights);
        let row_scales = int8::row_scales(store, &self.node.linear, &main.weights)?;
        self.loaded = Some(Loaded { main, side, gain, next_gain, row_scales, sequence, position });
        self.decode_kernels(store.target(), &main.weights)?.into_iter().for_each(|spec| store.expect(spec));
        Ok(())
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let loaded = self.loaded.as_ref().context("the weights are not loaded")?;
        let (x, k) = (planner.input(self.node.x)?, self.node.linear.k);
        ensure!(x.shape.last() == Some(&k), "the input has shape {:?}, but its last axis must be K = {k}", x.shape);
        let shape = [&x.shape[..x.shape.len() - 1], &[self.width(&loaded.main.weights)]].concat();
        if let Some(next_x) = self.next_x() {
            planner.set_output(next_x, Tensor::new(self.dtype, &[0], Buffer::Value(next_x).into()));
        }
        match planner.optional(self.node.residual) {
            Some(residual) if residual.shape[..] != shape => {
                let product = planner.scratch(self.dtype, &shape);
                self.multiply(planner, loaded, x, &product, None, None)?;
                let y = planner.output(self.node.y, self.dtype, &broadcast_shape(&[&shape, &residual.shape])?);
                planner.launch(Walk::new("Add", &y, &[product, residual.clone()])?.call());
                Ok(())
            }
            residual => {
                let y = planner.output(self.node.y, self.dtype, &shape);
                self.multiply(planner, loaded, x, &y, residual, loaded.next_gain)
            }
        }
    }
}

impl LinearOp {
    fn width(&self, weights: &Packed) -> usize {
        weights.rows / if self.node.linear.gate.is_some() { 2 } else { 1 }
    }

    fn next_x(&self) -> Option<ValueId> {
        self.node.next_norm.map(|(_, result)| result)
    }

    /// The kernels that a step of one token needs.
    fn decode_kernels(&self, target: &Target, weights: &Packed) -> Result<Vec<KernelSpec>> {
        let [x, residual] =
            [weights.k, self.width(weights)].map(|width| Tensor::new(self.dtype, &[width], weights.place()));
        let values = self.node.inputs();
        let given = [(Some(self.node.x), &x), (self.node.residual, &residual)];
        let tensor = |id| given.iter().find(|own| own.0 == Some(id)).map(|own| own.1);
        let inputs: Vec<_> = values.iter().map(|id| id.and_then(tensor)).collect();
        let mut planner = Planner::new(target, 0, &inputs, &[]).reading(&values);
        self.plan(&mut planner)?;
        Ok(planner.finish().calls.into_iter().map(|call| call.checked_kernel()).collect())
    }

    fn multiply(
        &self,
        planner: &mut Planner<'_>,
        loaded: &Loaded,
        x: &Tensor,
        y: &Tensor,
        residual: Option<&Tensor>,
        next_gain: Option<Gain>,
    ) -> Result<()> {
        let (target, weights) = (planner.target, loaded.main.weights);
        let tokens = x.count() / weights.k;
        ensure!(tokens <= MOST, "the input has {tokens} rows, and the limit is {MOST}");
        let side = loaded.side.map(|side| {
            (
                side,
                planner.output(
                    self.node.side_y,
                    self.dtype,
                    &[&x.shape[..x.shape.len() - 1], &[side.weights.rows]].concat(),
                ),
            )
        });
        let handed_over = planner.optional(self.node.handed_over).filter(|normalized| normalized.count() > 0);
        handed_over.inspect(|&normalized| planner.set_output(self.node.normalized, normalized.clone()));
        let (x, gain) = handed_over.map_or((x, loaded.gain), |normalized| (normalized, None));
        let kept = self.node.normalized.filter(|_| gain.is_some()).map(|id| planner.output(id, self.dtype, &x.shape));
        if tokens == 0 {
            return Ok(());
        }
        let kept = kept.map(|kept| kept.address()).transpose()?;
        // Dense weights leave the GEMV's rings too little room beside many tokens. The bits are the same.
        let cramped =
            |gemv: &Gemv| gemm::dense_on_hopper(target, &weights) && tokens > 4 && !gemv.can_normalize(&weights);
        let gemv =
            Gemv::choose(target, &weights, loaded.side.map(|side| side.weights), tokens).filter(|gemv| !cramped(gemv));
        let one_launch = gemv.filter(|gemv| side.is_none() || gemv.takes_narrow(target));
        let row_scales = loaded.row_scales.filter(|_| tokens >= int8::LEAST_TOKENS);
        let fused_gain = gain.filter(|_| match row_scales {
            Some(_) => side.is_none() && kept.is_none() && int8::can_normalize(&weights),
            None => one_launch.is_some_and(|gemv| gemv.can_normalize(&weights)),
        });
        let (given, launched) = (x, planner.launched());
        let (x, x_stride) = match gain {
            Some(gain) if fused_gain.is_none() => {
                let stride = weights.k.next_multiple_of(8);
                let normalized = kept.map_or_else(|| planner.scratch(self.dtype, &[tokens, stride]).address(), Ok)?;
                normalize(planner, x, gain, normalized, stride)?;
                (normalized, stride)
            }
            _ => planner.rows(x)?,
        };
        let product = Product {
            weights,
            tokens,
            x,
            x_stride,
            y: y.address()?,
            width: y.count() / tokens,
            gate: self.node.linear.gate,
            bias: loaded.main.bias,
            normalized: kept.filter(|_| fused_gain.is_some()),
            residual: residual.map(|residual| planner.rows(residual)).transpose()?,
            next_norm: None,
        };
        // A phase applies the norm itself, whatever the chain does. It takes x as it lies, and copies no residual.
        let apart = usize::from(gain.is_some() && fused_gain.is_none());
        let unnormalized = match apart {
            0 => Some((x, x_stride)),
            _ => given.aligned_rows().filter(|_| planner.launched() == launched + 1),
        };
        let mut side = side.and_then(|(Matrix { weights, bias }, y)| {
            Some(Product { weights, bias, y: y.place?, width: weights.rows, ..product })
        });
        if let Some(side) = side.take_if(|_| one_launch.is_none()) {
            match Gemv::choose(target, &side.weights, None, tokens) {
                Some(gemv) => planner.launch(gemv.call(target, &side, None, None, [None; 2])),
                None => self.choose_gemm(target, &side)?.plan(planner, &side),
            }
        }
        if let Some(row_scales) = row_scales {
            return int8::plan(planner, &product, fused_gain, row_scales);
        }
        let Some(gemv) = gemv else {
            let gemm = self.choose_gemm(target, &product)?;
            let next_norm = next_gain
                .filter(|_| gemm.splits > 1)
                .and_then(|gain| Some((gain, planner.output(self.next_x(), self.dtype, &y.shape).place?)));
            gemm.plan(planner, &Product { next_norm, ..product });
            return Ok(());
        };
        let [previous, next] =
            [-1, 1].map(|step| loaded.sequence.get()?.get(loaded.position.checked_add_signed(step)?));
        let nothing_between = self.node.follows_product && loaded.gain.is_some() == fused_gain.is_some();
        let neighbours = [previous.filter(|_| nothing_between), next];
        planner.launch(gemv.call(target, &product, side.as_ref(), fused_gain, neighbours));
        // Other dense weights are left to the chain, which reads them as fast.
        let may_be_phase = one_launch.is_some() && (!weights.layout.is_dense() || self.node.may_route);
        if let Some((x, x_stride)) = unnormalized.filter(|_| may_be_phase) {
            planner.offer(|_| {
                Product { x, x_stride, normalized: kept, ..product }.phase(
                    target,
                    gain,
                    side.as_ref(),
                    gemv.blocks,
                    1 + apart,
                )
            });
        }
        Ok(())
    }

    fn choose_gemm(&self, target: &Target, product: &Product) -> Result<Gemm> {
        let slices = tiles::slices(target, &product.weights, product.tokens, self.node.linear.wide);
        tiles::choose(target, &product.weights, product.tokens, slices)
    }
}

impl Product {
    /// A kernel with this product's epilogue.
    fn kernel(&self, source: &'static str, name: &str) -> KernelSpec {
        self.kernel_for_residual(source, name, self.residual.is_some())
    }

    /// The same for a GEMM, in which one variant serves products with a residual and without.
    fn gemm_kernel(&self, source: &'static str, name: &str) -> KernelSpec {
        self.kernel_for_residual(source, name, self.gate.is_none())
    }

    fn kernel_for_residual(&self, source: &'static str, name: &str, residual: bool) -> KernelSpec {
        let odd_width = self.gate.is_none() && self.width % 2 == 1;
        with_epilogue(self.weights.layout.kernel(source, name), self.gate_name(), residual, odd_width)
    }

    fn gate_name(&self) -> &'static str {
        match self.gate {
            None => "kNoGate",
            Some(Activation::Silu) => "kSilu",
            Some(Activation::Gelu) => "kGelu",
            Some(Activation::GeluTanh) => "kGeluTanh",
        }
    }

    /// A kernel that leaves the epilogue to another.
    fn bare_kernel(&self, source: &'static str, name: &str) -> KernelSpec {
        with_epilogue(self.weights.layout.kernel(source, name), "kNoGate", false, false)
    }

    /// Appends an `Output` of `kernels/linear/epilogue.cuh`.
    fn append_output(&self, name: &'static str, call: Call) -> Call {
        call.nested(name, |call| {
            call.writes_vectors("y", self.y)
                .reads("bias", self.bias)
                .reads_vectors("residual", self.residual.map(|(place, _)| place))
                .long("residual_stride", self.residual.map_or(0, |(_, stride)| stride / 2))
                .int("tokens", self.tokens)
                .int("width", self.width)
        })
    }

    /// Whether the outputs come in whole vectors, as `kernels/linear/staged_output.cuh` needs.
    fn can_stage(&self) -> bool {
        self.weights.rows.is_multiple_of(8)
    }

    fn traffic(&self) -> usize {
        let outputs = self.width * if self.residual.is_some() { 2 } else { 1 };
        self.weights.bytes() + self.tokens * (self.weights.k + outputs) * 2
    }
}

fn with_epilogue(kernel: KernelSpec, gate: &str, residual: bool, odd_width: bool) -> KernelSpec {
    kernel.with("GATE", gate).with("RESIDUAL", u8::from(residual)).with("ODD_WIDTH", u8::from(odd_width))
}
