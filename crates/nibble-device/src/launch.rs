//! Kernels and launches as plain data.

use std::fmt::Display;

use compact_str::{CompactString, ToCompactString};

/// An address in device memory.
pub type Address = u64;

/// One variant of a kernel source.
///
/// Each `.cu` file defines one `struct Params` and one entry point (`NIBBLE_KERNEL`) that takes it by value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelSpec {
    /// The file's path below `kernels/`.
    pub source: &'static str,
    /// The entry point's name, as statistics and profiles show it. Several variants may share one.
    pub name: String,
    /// Compile-time parameters, passed as macros. A plan makes thousands, so short values take no allocation.
    pub defines: Vec<(&'static str, CompactString)>,
    /// Assertions about `Params`, in the macros of `kernels/common/arguments.cuh`; or empty, for none.
    pub arguments: String,
}

impl KernelSpec {
    pub fn new(source: &'static str, name: impl Into<String>) -> Self {
        Self { source, name: name.into(), defines: Vec::with_capacity(16), arguments: String::new() }
    }

    #[inline]
    pub fn with(mut self, parameter: &'static str, value: impl Display) -> Self {
        self.defines.push((parameter, value.to_compact_string()));
        self
    }
}

/// A compiled kernel: an index that means something only to the device that gave it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel(pub usize);

impl Kernel {
    const LIBRARY: usize = 1 << (usize::BITS - 1);

    /// A handle for a call of the vendor's library, from [`crate::blas::Blas::kernel`].
    pub fn library_call(index: usize) -> Self {
        Self(Self::LIBRARY | index)
    }

    #[inline]
    pub fn library_index(self) -> Option<usize> {
        (self.0 & Self::LIBRARY != 0).then_some(self.0 & !Self::LIBRARY)
    }
}

/// One kernel, or one [`Kernel::library_call`]. The latter has only `params` ([`crate::blas::Operands`]), overlaps
/// with neither neighbour, and cannot be patched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [u32; 3],
    /// Blocks are one-dimensional, in whole warps.
    pub threads: u32,
    /// A block gets this much shared memory, or what the kernel declares if that is more.
    pub shared_bytes: u32,
    /// The kernel may start before the one ahead of it ends (programmatic dependent launch, sm_90 and up).
    pub overlap: bool,
    /// The bytes of the kernel's `Params`.
    pub params: Vec<u8>,
}

/// A tiled view of memory for Hopper's copy engine. Reads outside it give zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorMap {
    /// If so, elements have 16 bits and land with the 128-byte swizzle of `wgmma`; if not, 64 bits, and land in order.
    pub swizzled: bool,
    /// Extents in elements, innermost first.
    pub dims: [u64; 3],
    /// Strides in bytes of every dimension but the first.
    pub strides: [u64; 2],
    /// The extents of one copy.
    pub tile: [u32; 3],
}
