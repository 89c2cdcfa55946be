//! MatMul and Gemm in the forms that no `Linear` takes: fp32, batches, factors, or a B given at each step.

mod invariant;
mod panels;
mod product;
mod tree;
mod tuned;

use anyhow::{Result, ensure};
use nibble_graph::schema::Gemm;
use nibble_graph::{Graph, Node};

use self::product::Product;
pub(crate) use self::tree::check_types as check_tree_types;
use crate::strided::broadcast_shape;
use crate::{GemmMode, Op, Planner, Tensor};

/// Kernels count rows, columns and K in 32 bits, and run past the end by a few tiles.
const MOST_SIZE: usize = 1 << 30;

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

    fn strided(&self, batch: &[usize]) -> Result<product::Operand> {
        let ([size, _], [stride, k_stride]) = (self.sizes(), self.strides());
        let (place, batch_strides) = (self.0.address()?, self.batch_strides(batch)?);
        Ok(product::Operand { place, size, stride, k_stride, batch_strides })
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
        ensure!(nibble_graph::schema::element_count(&shape).is_some(), "shape {shape:?} is too large");
        let output = planner.output(0, self.dtype, &shape);
        // With a beta of 0, C is not read, as in BLAS.
        let c = planner.optional(2).map(|c| c.broadcast(&[m, n])).transpose()?.filter(|_| self.beta != 0.0);
        let tree = self.tree || planner.target.gemm == GemmMode::Tree;
        if !tree && planner.target.gemm == GemmMode::Tuned && k * output.count() > 0 {
            let (a, b, c, y, alpha, beta) = (&a.0, &b.0, c.as_ref(), &output, self.alpha, self.beta);
            return tuned::Product { batch: &batch, a, b, c, y, alpha, beta }.plan(planner);
        }
        if output.count() == 0 {
            return Ok(());
        }

        let (a, b, y) = (a.strided(&batch)?, b.strided(&batch)?, output.address()?);
        let mut product = Product { a, b, k, batch, c, y, alpha: self.alpha, beta: self.beta };
        product.fold_batch();
        let sizes = [product.a.size, n, k];
        ensure!(sizes.iter().all(|&size| size <= MOST_SIZE), "M, N and K are {sizes:?}, and the limit is 2^30");
        let call =
            if tree { tree::call(planner, &product)? } else { invariant::call(planner.target, &product, self.dtype)? };
        planner.launch(call.traffic(left.bytes() + right.bytes() + output.bytes()));
        Ok(())
    }
}
