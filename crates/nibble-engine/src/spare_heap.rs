//! Touches the memory that the next plans will grow into. In a virtual machine, the first touch of a huge page can take
//! longer than a whole plan.

use std::hint::black_box;
use std::iter::repeat_n;

/// The plugin's allocator has one region for objects of up to 10 KB, and another for the next larger ones.
const SIZES: [usize; 2] = [8 << 10, 64 << 10];
/// A plan takes about a megabyte.
const BYTES_OF_EACH: usize = 6 << 20;
const PAGE: usize = 4096;

pub(crate) fn touch() {
    let touched = |size| {
        let mut object = Box::<[u8]>::new_uninit_slice(size);
        object.iter_mut().step_by(PAGE).for_each(|byte| _ = byte.write(0));
        object
    };
    let sizes = SIZES.into_iter().flat_map(|size| repeat_n(size, BYTES_OF_EACH / size));
    black_box(Vec::from_iter(sizes.map(touched)));
}
