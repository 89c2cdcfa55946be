//! The tensor maps and the ring of `kernels/dense/panels.cuh`.

use nibble_device::TensorMap;

use super::product::{Operand, Product, single_stride};
use crate::{Call, Place, Target};

/// How much of K a stage holds, and the side of the square that one copy brings.
const PANEL: usize = 64;
pub(super) const WARPGROUP: usize = 128;

pub(super) fn hopper_threads(rows: usize) -> usize {
    if rows > PANEL { 3 * WARPGROUP } else { WARPGROUP + 32 }
}

pub(super) struct Maps {
    operands: [(Place, TensorMap); 2],
    k: usize,
}

impl Maps {
    pub fn append_to(&self, call: Call) -> Call {
        let [(a, a_map), (b, b_map)] = self.operands;
        call.nested("maps", |call| call.tensor_map("a", a, a_map).tensor_map("b", b, b_map))
    }

    /// Appends a `Feed` for tiles of this many rows and columns.
    pub fn append_feed(&self, call: Call, tile: [usize; 2]) -> Call {
        let maps @ [a, b] = self.operands.each_ref().map(|(_, map)| map);
        let stage_bytes = maps.into_iter().zip(tile).map(|(map, size)| size * map.tile[1] as usize * 2).sum();
        call.nested("feed", |call| {
            call.flag("a_batch_step", a.dims[2] > 1)
                .flag("b_batch_step", b.dims[2] > 1)
                .int("k", self.k)
                .int("stage_bytes", stage_bytes)
        })
    }
}

impl Product {
    /// For 16-bit operands. `None` if the GPU has no tensor maps, or they cannot follow an operand.
    pub fn maps(&self, target: &Target) -> Option<Maps> {
        let [a, b] = [&self.a, &self.b].map(|operand| Some((operand.place, operand.tensor_map(self.k, &self.batch)?)));
        (target.warpgroup_mma && self.k > 0).then_some(Maps { operands: [a?, b?], k: self.k })
    }
}

impl Operand {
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
            dims: [inner.0 as u64, outer.0 as u64, batches as u64],
            strides: [2 * line as u64, 2 * batch_stride as u64],
            // The copy engine is slow to fill rows beyond the end with zeros, and only those of K need it.
            tile: [PANEL as u32, if self.k_inner() { self.size.min(PANEL) } else { PANEL } as u32, 1],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;

    fn map(size: usize, strides: [usize; 2], k: usize, batch: &[(usize, usize)]) -> Option<([u64; 3], [u64; 2])> {
        let (batch, batch_strides): (Vec<_>, _) = batch.iter().copied().unzip();
        let place = Buffer::Constant(0).into();
        let operand = Operand { place, size, stride: strides[0], k_stride: strides[1], batch_strides };
        operand.tensor_map(k, &batch).map(|map| (map.dims, map.strides))
    }

    #[test]
    fn maps_follow_the_contiguous_axis() {
        assert_eq!(map(5, [40, 1], 33, &[]), Some(([33, 5, 1], [80, 80])));
        assert_eq!(map(16, [1, 16], 33, &[(3, 0)]), Some(([16, 33, 1], [32, 32])));
        assert_eq!(map(1, [33, 1], 33, &[]), Some(([33, 1, 1], [80, 80])));
        assert_eq!(map(4, [64, 1], 64, &[(2, 768), (3, 256)]), Some(([64, 4, 6], [128, 512])));
    }

    #[test]
    fn odd_strides_get_no_map() {
        assert_eq!(map(5, [33, 1], 33, &[]), None);
        assert_eq!(map(5, [0, 1], 64, &[]), None);
        assert_eq!(map(8, [2, 16], 64, &[]), None);
        assert_eq!(map(4, [64, 1], 64, &[(2, 256), (3, 0)]), None);
    }
}
