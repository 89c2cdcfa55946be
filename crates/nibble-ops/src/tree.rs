//! The tree product of `kernels/tree/`: bf16 sums in an order that K alone decides. Tiles change no bits.

use anyhow::{Result, ensure};
use nibble_device::{KernelSpec, TensorMap};
use nibble_graph::schema::Gemm;
use nibble_graph::{DataType, Graph};

use crate::strided::{Axes, blocks};
use crate::{Arg, Call, Place, Planner, Target, Tensor};

const LEAF: usize = 32;
/// How much of K a stage holds, and the side of the square that one tensor-map copy brings.
const PANEL: usize = 64;
/// Kernels count rows, columns and K in 32 bits, and run past the end by a tile.
const MOST_SIZE: usize = 1 << 30;
const WARPGROUP: usize = 128;

/// Refuses a lowered graph with a MatMul or Gemm that `gemm=tree` cannot run.
pub(crate) fn check_types(graph: &Graph<'_>) -> Result<()> {
    for node in graph.nodes.iter().filter(|node| node.is("", "MatMul") || node.is("", "Gemm")) {
        let (dtype, op_type, name) = (Gemm::read(graph, node)?.dtype, &node.op_type, &node.name);
        ensure!(
            dtype == DataType::BF16,
            "gemm=tree multiplies only bfloat16, but {op_type} node '{name}' has {dtype}; \
             export the model in bfloat16, or use gemm=invariant"
        );
    }
    Ok(())
}

/// A batch of matrices, each `size` rows of A or columns of B by K. Strides are in elements.
#[derive(Clone, Debug)]
pub(crate) struct Operand {
    pub place: Place,
    pub size: usize,
    pub stride: usize,
    pub k_stride: usize,
    pub batch_strides: Vec<usize>,
}

/// `y = alpha * a * b + beta * c`, where `y` is row-major and `c` is one matrix.
pub(crate) struct Product {
    pub a: Operand,
    pub b: Operand,
    pub k: usize,
    pub batch: Vec<usize>,
    pub c: Option<Tensor>,
    pub y: Place,
    pub alpha: f32,
    pub beta: f32,
}

/// The one stride with which axes can be walked as a single axis, if there is one. It is 0 for a single element.
fn single_stride(shape: &[usize], strides: &[usize]) -> Option<usize> {
    let axes: Vec<_> = shape.iter().zip(strides).filter(|(size, _)| **size != 1).collect();
    let continuous = axes.windows(2).all(|pair| *pair[0].1 == pair[1].0 * pair[1].1);
    continuous.then(|| axes.last().map_or(0, |axis| *axis.1))
}

impl Operand {
    fn k_inner(&self) -> bool {
        self.k_stride == 1
    }

    /// A map whose third axis is the batch, unless the copy engine cannot follow the strides.
    fn tensor_map(&self, k: usize, batch: &[usize]) -> Option<TensorMap> {
        let (mut inner, mut outer) = ((k, self.k_stride), (self.size, self.stride));
        if !self.k_inner() {
            (inner, outer) = (outer, inner);
        }
        let line = if outer.0 == 1 { inner.0.next_multiple_of(8) } else { outer.1 };
        let (batches, batch_stride) = match single_stride(batch, &self.batch_strides)? {
            0 => (1, line),
            stride => (batch.iter().product(), stride),
        };
        let aligned = [self.place.offset, 2 * line, 2 * batch_stride].iter().all(|bytes| bytes.is_multiple_of(16));
        (aligned && inner.1 == 1 && line >= inner.0).then(|| TensorMap {
            swizzled: true,
            dims: vec![inner.0 as u64, outer.0 as u64, batches as u64],
            strides: vec![2 * line as u64, 2 * batch_stride as u64],
            tile: vec![PANEL as u32, PANEL as u32, 1],
        })
    }
}

/// A block's tile of the result, and where the levels of its tree live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Tiling {
    rows: usize,
    columns: usize,
    stages: usize,
    register_levels: usize,
    shared_levels: usize,
}

impl Tiling {
    const PORTABLE: Self = Self { rows: 64, columns: 64, stages: 2, register_levels: 2, shared_levels: 3 };
    /// Two blocks share a multiprocessor.
    const HOPPER_SMALL: Self = Self { rows: 64, columns: 64, stages: 5, register_levels: 4, shared_levels: 3 };
    /// Fills a multiprocessor's registers and shared memory.
    const HOPPER_LARGE: Self = Self { rows: 128, columns: 128, stages: 5, register_levels: 4, shared_levels: 2 };

    fn portable(rows: usize) -> Self {
        Self { rows: if rows <= 32 { 32 } else { 64 }, ..Self::PORTABLE }
    }

    /// The large tile, unless half of it or half of the multiprocessors would be idle.
    fn hopper(target: &Target, rows: usize, large_tiles: usize) -> Self {
        if rows <= 64 || 2 * large_tiles <= target.multiprocessors { Self::HOPPER_SMALL } else { Self::HOPPER_LARGE }
    }

    fn node_bytes(self) -> usize {
        self.rows * self.columns * 2
    }

    fn high_levels(self, leaves: usize) -> usize {
        (leaves.next_power_of_two().ilog2() as usize).saturating_sub(self.register_levels)
    }

    /// With two barriers a stage.
    fn hopper_shared(self) -> usize {
        self.stages * ((self.rows + self.columns) * PANEL * 2 + 16) + self.shared_levels * self.node_bytes()
    }

    /// Each staged line is padded by 8 elements, and there are at most 64.
    fn portable_shared(self) -> usize {
        self.stages * (self.rows + self.columns + 2 * 8) * PANEL * 2 + self.shared_levels * self.node_bytes()
    }
}

impl Product {
    pub fn plan(mut self, planner: &mut Planner<'_>) -> Result<()> {
        self.fold_batch();
        let sizes = [self.a.size, self.b.size, self.k];
        ensure!(sizes.iter().all(|&size| size <= MOST_SIZE), "M, N and K are {sizes:?}, and the limit is 2^30");
        if self.a.size * self.b.size * self.batches() == 0 {
            return Ok(());
        }
        let map = |operand: &Operand| operand.tensor_map(self.k, &self.batch).filter(|_| planner.target.warpgroup_mma);
        let call = match map(&self.a).zip(map(&self.b)) {
            _ if self.k < LEAF => self.small_k()?,
            Some(maps) => self.hopper(planner, maps)?,
            None => self.portable(planner)?,
        };
        let elements = (self.a.size + self.b.size) * self.k + self.a.size * self.b.size;
        planner.launch(call.traffic(2 * elements * self.batches()));
        Ok(())
    }

    /// Batches that share B become more rows of A, so that they share its tiles too.
    fn fold_batch(&mut self) {
        let shape = [&self.batch[..], &[self.a.size]].concat();
        let strides = [&self.a.batch_strides[..], &[self.a.stride]].concat();
        let shared_b = single_stride(&self.batch, &self.b.batch_strides) == Some(0);
        if let Some(stride) = single_stride(&shape, &strides).filter(|_| shared_b && self.batches() > 1) {
            (self.a.size, self.a.stride) = (shape.iter().product(), stride);
            (self.batch, self.a.batch_strides, self.b.batch_strides) = Default::default();
        }
    }

    fn batches(&self) -> usize {
        self.batch.iter().product()
    }

    fn tiles(&self, rows: usize, columns: usize) -> Result<usize> {
        blocks(self.a.size.div_ceil(rows) * self.b.size.div_ceil(columns) * self.batches(), 1)
    }

    fn kernel(&self, source: &'static str, name: &str) -> KernelSpec {
        KernelSpec::new(source, name).with("FACTORS", u8::from(self.alpha != 1.0 || self.c.is_some()))
    }

    fn tiled_kernel(&self, source: &'static str, name: &str, tiling: Tiling) -> KernelSpec {
        self.kernel(source, &format!("{name}_{}x{}", tiling.rows, tiling.columns))
            .with("ROWS", tiling.rows)
            .with("REGISTER_LEVELS", tiling.register_levels)
            .with("SHARED_LEVELS", tiling.shared_levels)
            .with("A_K_INNER", self.a.k_inner())
            .with("B_K_INNER", self.b.k_inner())
    }

    fn small_k(&self) -> Result<Call> {
        let (rows, columns) = (128, 64);
        let kernel = self.kernel("tree/small_k.cu", "tree_gemm_small_k").with("ELEMENT", "bf16");
        let tiles = self.tiles(rows, columns)?;
        let call = Call::new(kernel, [tiles, 1, 1], WARPGROUP).shared((rows + columns) * LEAF * 2);
        self.append_operands(self.append_output(call, tiles))
    }

    fn portable(&self, planner: &mut Planner<'_>) -> Result<Call> {
        let tiling = Tiling::portable(self.a.size);
        let kernel = self.tiled_kernel("tree/gemm.cu", "tree_gemm", tiling).with("ELEMENT", "bf16");
        let call = Call::new(kernel, [1; 3], WARPGROUP).shared(tiling.portable_shared());
        self.append_operands(self.append_work(planner, call, tiling)?)
    }

    fn hopper(&self, planner: &mut Planner<'_>, (a, b): (TensorMap, TensorMap)) -> Result<Call> {
        let large = Tiling::HOPPER_LARGE;
        let tiling = Tiling::hopper(planner.target, self.a.size, self.tiles(large.rows, large.columns)?);
        let kernel = self.tiled_kernel("tree/gemm_wgmma.cu", "tree_gemm_wgmma", tiling);
        let kernel = kernel.with("COLUMNS", tiling.columns).with("STAGES", tiling.stages);
        let threads = if tiling == large { 3 * WARPGROUP } else { WARPGROUP + 32 };
        let batch_steps = [&a, &b].map(|map| usize::from(map.dims[2] > 1));
        let call = Call::new(kernel, [1; 3], threads)
            .shared(tiling.hopper_shared())
            .arg(Arg::TensorMap { place: self.a.place, map: a })
            .arg(Arg::TensorMap { place: self.b.place, map: b });
        Ok(batch_steps.into_iter().fold(self.append_work(planner, call, tiling)?, Call::int))
    }

    /// Sets the grid to as many blocks as can be resident, and appends an `Output` and a `Tree`.
    fn append_work(&self, planner: &mut Planner<'_>, mut call: Call, tiling: Tiling) -> Result<Call> {
        const RESERVED_SHARED: usize = 1024;
        let (tiles, leaves) = (self.tiles(tiling.rows, tiling.columns)?, self.k.div_ceil(LEAF));
        let resident = (planner.target.shared_per_multiprocessor / (call.shared_bytes + RESERVED_SHARED)).clamp(1, 3);
        call.grid[0] = tiles.min(resident * planner.target.multiprocessors);
        let high_levels = tiling.high_levels(leaves);
        let spilled = call.grid[0] * high_levels.saturating_sub(tiling.shared_levels) * tiling.node_bytes();
        let spill = if spilled > 0 { planner.scratch(DataType::U8, &[spilled]).place } else { None };
        Ok(self.append_output(call, tiles).writes_vectors(spill).int(leaves).int(high_levels))
    }

    /// Appends an `Output` of `kernels/tree/output.cuh`. Whatever follows it starts with a pointer, which aligns it.
    fn append_output(&self, call: Call, tiles: usize) -> Call {
        let call = call.writes(self.y).reads(self.c.as_ref().and_then(|c| c.place));
        let call = self.c.as_ref().map_or(&[0; 2][..], |c| &c.strides).iter().copied().fold(call, Call::long);
        call.int(self.a.size).int(self.b.size).int(tiles).float(self.alpha).float(self.beta)
    }

    /// Appends the `Operands` of `kernels/tree/strided.cuh`.
    fn append_operands(&self, call: Call) -> Result<Call> {
        let append = |call: Call, of: &Operand| call.reads(of.place).long(of.size).long(of.stride).long(of.k_stride);
        let batches = Axes::merged(&self.batch, &[self.a.batch_strides.clone(), self.b.batch_strides.clone()])?;
        Ok(batches.append_to(append(append(call, &self.a), &self.b).long(self.k)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;

    fn map(size: usize, strides: [usize; 2], k: usize, batch: &[(usize, usize)]) -> Option<(Vec<u64>, Vec<u64>)> {
        let (batch, batch_strides): (Vec<_>, _) = batch.iter().copied().unzip();
        let place = Buffer::Constant(0).into();
        let operand = Operand { place, size, stride: strides[0], k_stride: strides[1], batch_strides };
        operand.tensor_map(k, &batch).map(|map| (map.dims, map.strides))
    }

    #[test]
    fn maps_follow_the_contiguous_axis() {
        assert_eq!(map(5, [40, 1], 33, &[]), Some((vec![33, 5, 1], vec![80, 80])));
        assert_eq!(map(16, [1, 16], 33, &[(3, 0)]), Some((vec![16, 33, 1], vec![32, 32])));
        assert_eq!(map(1, [33, 1], 33, &[]), Some((vec![33, 1, 1], vec![80, 80])));
        assert_eq!(map(4, [64, 1], 64, &[(2, 768), (3, 256)]), Some((vec![64, 4, 6], vec![128, 512])));
    }

    #[test]
    fn odd_strides_get_no_map() {
        assert_eq!(map(5, [33, 1], 33, &[]), None);
        assert_eq!(map(5, [0, 1], 64, &[]), None);
        assert_eq!(map(8, [2, 16], 64, &[]), None);
        assert_eq!(map(4, [64, 1], 64, &[(2, 256), (3, 0)]), None);
    }

    #[test]
    fn tiles_fit_their_gpus() {
        assert!(Tiling::HOPPER_LARGE.hopper_shared() <= 227 << 10);
        assert!(Tiling::HOPPER_SMALL.hopper_shared() <= 113 << 10);
        assert!(Tiling::PORTABLE.portable_shared() <= 99 << 10);
    }

    #[test]
    fn registers_take_the_lowest_levels() {
        assert_eq!([1, 16, 17, 128, 384].map(|leaves| Tiling::HOPPER_LARGE.high_levels(leaves)), [0, 0, 1, 3, 5]);
    }
}
