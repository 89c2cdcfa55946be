//! MatMul and Gemm in the forms that no `Linear` takes: fp32, batches, factors, or a B given at each step.

use anyhow::{Result, ensure};
use nibble_device::KernelSpec;
use nibble_graph::schema::Gemm;
use nibble_graph::{Graph, Node};

use crate::strided::{Axes, blocks, broadcast_shape};
use crate::{Call, GemmMode, Op, Planner, Tensor, c_type, tree, tuned};

const THREADS: usize = 128;
const TILE: usize = 64;
const STAGES: usize = 2;

pub(crate) fn parse(graph: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    Ok(Box::new(Gemm::read(graph, node)?))
}

/// A batch of matrices whose last axis is K. Its other axis holds the rows of A or the columns of B.
struct Operand(Tensor);

impl Operand {
    fn new(planner: &mut Planner<'_>, tensor: &Tensor, k_is_last: bool) -> Result<Self> {
        let rank = tensor.shape.len();
        if rank == 1 {
            return Ok(Self(planner.reshape(tensor, &[1, tensor.shape[0]])?));
        }
        let mut order: Vec<_> = (0..rank).collect();
        if !k_is_last {
            order.swap(rank - 2, rank - 1);
        }
        Ok(Self(tensor.permuted(&order)))
    }

    fn batch(&self) -> &[usize] {
        &self.0.shape[..self.0.shape.len() - 2]
    }

    fn sizes(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.0.shape[self.batch().len() + axis])
    }

    fn strides(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.0.strides[self.batch().len() + axis])
    }

    fn batch_strides(&self, batch: &[usize]) -> Result<Vec<usize>> {
        Ok(self.0.broadcast_strides(&[batch, &self.sizes()].concat())?[..batch.len()].to_vec())
    }

    fn for_tree(&self, batch: &[usize]) -> Result<tree::Operand> {
        let ([size, _], [stride, k_stride]) = (self.sizes(), self.strides());
        let (place, batch_strides) = (self.0.address()?, self.batch_strides(batch)?);
        Ok(tree::Operand { place, size, stride, k_stride, batch_strides })
    }

    fn append_to(&self, call: Call) -> Result<Call> {
        Ok(self.strides().into_iter().fold(call.reads(self.0.address()?).long(self.sizes()[0]), Call::long))
    }
}

impl Op for Gemm {
    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let (left, right) = (planner.input(0)?, planner.input(1)?);
        let mismatch = || format!("shapes {:?} and {:?} cannot be multiplied", left.shape, right.shape);
        let ranks = [left.shape.len(), right.shape.len()];
        ensure!(if self.batched { !ranks.contains(&0) } else { ranks == [2, 2] }, mismatch());
        let (a, b) = (Operand::new(planner, left, !self.transpose_a)?, Operand::new(planner, right, self.transpose_b)?);
        let ([m, k], [n, depth]) = (a.sizes(), b.sizes());
        ensure!(k == depth, mismatch());

        let batch = broadcast_shape(&[a.batch(), b.batch()])?;
        let sides = [m, n].into_iter().zip(ranks).filter_map(|(size, rank)| (rank > 1).then_some(size));
        let shape: Vec<_> = batch.iter().copied().chain(sides).collect();
        let grid = blocks(
            [m, n].iter().map(|size| size.div_ceil(TILE)).chain(batch.clone()).fold(1, usize::saturating_mul),
            1,
        )?;
        let output = planner.output(0, self.dtype, &shape);
        // With a beta of 0, C is not read, as in BLAS.
        let c = planner.optional(2).map(|c| c.broadcast(&[m, n])).transpose()?.filter(|_| self.beta != 0.0);
        if self.tree || planner.target.gemm == GemmMode::Tree {
            let (a, b, y) = (a.for_tree(&batch)?, b.for_tree(&batch)?, output.address()?);
            return tree::Product { a, b, k, batch, c, y, alpha: self.alpha, beta: self.beta }.plan(planner);
        }
        if planner.target.gemm == GemmMode::Tuned && k * output.count() > 0 {
            let (a, b, c, y, alpha, beta) = (&a.0, &b.0, c.as_ref(), &output, self.alpha, self.beta);
            return tuned::Product { batch: &batch, a, b, c, y, alpha, beta }.plan(planner);
        }

        let kernel = KernelSpec::new("dense/matmul.cu", "matmul")
            .with("ELEMENT", c_type(self.dtype))
            .with("A_K_INNER", a.strides()[1] == 1)
            .with("B_K_INNER", b.strides()[1] == 1);
        let call = Call::new(kernel, [grid, 1, 1], THREADS)
            .shared(STAGES * 2 * TILE * (self.dtype.bytes(TILE) + 16))
            .traffic(left.bytes() + right.bytes() + output.bytes())
            .writes(output.address()?);
        let call = b.append_to(a.append_to(call)?)?.long(k).reads(c.as_ref().and_then(|c| c.place));
        let call = c.map_or(vec![0; 2], |c| c.strides).into_iter().fold(call, Call::long);
        let batches = Axes::merged(&batch, &[a.batch_strides(&batch)?, b.batch_strides(&batch)?])?;
        planner.launch(batches.append_to(call).float(self.alpha).float(self.beta));
        Ok(())
    }
}
