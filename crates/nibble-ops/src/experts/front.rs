//! Whether the one-kernel step does part of the up projection first, in all blocks: the front of
//! `kernels/persistent/up_order.cuh`.

use crate::linear::{Packed, UNIT_INPUTS};
use crate::persistent::USUAL_SPAN_UNITS;

#[derive(Debug, PartialEq)]
pub(super) struct Front {
    /// Of each slice of the down projection's x.
    pub units: usize,
    pub tiles: usize,
    /// So many blocks, from the first on, share the other tiles.
    pub blocks_for_rest: usize,
}

impl Front {
    /// It gives all but the last span of each of the down projection's `slices`, and is empty unless that leaves the
    /// busiest block less to do. The up projection has fewer slots than the other where a shared expert's come early.
    pub fn choose(blocks: usize, [up, down]: [&Packed; 2], [up_slots, down_slots]: [usize; 2], slices: usize) -> Self {
        let units = (down.units().div_ceil(slices) - 1) / USUAL_SPAN_UNITS * USUAL_SPAN_UNITS;
        let all = up_slots * up.tiles();
        let tiles = all * slices * units * UNIT_INPUTS / down.k;
        // The first blocks have the shorter shares of the down projection.
        let blocks_for_rest = blocks - down.tiles() % blocks;
        let work = |up_tiles, down_tiles| up_tiles * up.units() + down_tiles * down_slots * down.units();
        let without = work(all.div_ceil(blocks), down.tiles().div_ceil(blocks));
        let with = work(tiles.div_ceil(blocks) + (all - tiles).div_ceil(blocks_for_rest), down.tiles() / blocks);
        if units > 0 && with < without {
            Self { units, tiles, blocks_for_rest }
        } else {
            Self { units: 0, tiles: 0, blocks_for_rest: blocks }
        }
    }
}

#[cfg(test)]
mod tests {
    use nibble_graph::DataType;

    use super::*;
    use crate::linear::Layout;

    /// On an H100, for experts with a gate.
    fn front(hidden: usize, inner: usize, slots: usize, slices: usize) -> Front {
        let layout = Layout { dtype: DataType::F16, bits: 4, block: 32, zero_points: false, fp4: false };
        let [up, down] = [(hidden, 2 * inner), (inner, hidden)].map(|(k, rows)| Packed { address: 0, layout, k, rows });
        Front::choose(132, [&up, &down], [slots; 2], slices)
    }

    #[test]
    fn blocks_with_one_tile_of_gpt_oss_down_projection_take_the_rest() {
        // Of 180 tiles, 48 blocks have two. A slice has 11 or 12 units, and 16 tiles give a unit.
        assert_eq!(front(2880, 2880, 4, 2), Front { units: 8, tiles: 4 * 2 * 8 * 16, blocks_for_rest: 84 });
    }

    #[test]
    fn there_is_none_where_it_would_even_nothing_out() {
        let none = Front { units: 0, tiles: 0, blocks_for_rest: 132 };
        assert_eq!(front(2112, 2880, 4, 2), none, "all blocks have one tile");
        assert_eq!(front(4096, 14336, 2, 4), none, "only 8 blocks have fewer than two");
        assert_eq!(front(2880, 1024, 4, 2), none, "a slice is one span");
    }
}
