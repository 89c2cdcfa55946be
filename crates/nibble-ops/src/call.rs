//! A launch whose addresses are still symbolic.

use nibble_device::blas::Matmul;
use nibble_device::{Address, KernelSpec, TensorMap};

use crate::{Buffer, Place};

/// One field of a kernel's `Params`. Fields are laid out in order, as a C compiler would.
#[derive(Clone, Debug, PartialEq)]
pub enum Arg {
    /// Null for `None`. Binding fails if the caller's memory makes the address no multiple of `align`.
    Pointer {
        place: Option<Place>,
        written: bool,
        align: usize,
    },
    I32(i32),
    I64(i64),
    F32(f32),
    /// 128 bytes, aligned to 64.
    TensorMap {
        place: Place,
        map: TensorMap,
    },
    /// A `Checker` (`kernels/common/fault.cuh`): the fault record, which it writes, and the check's number.
    Check(Check),
}

/// A test of values that only the device holds. The error names the node and fills in `{value}` and `{limit}`.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub message: &'static str,
}

/// Every kernel calls `await_previous()` in every block, so the engine lets any call overlap the one ahead of it,
/// unless that could disturb `early_reads`.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub kernel: KernelSpec,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    pub args: Vec<Arg>,
    /// What the kernel reads before its wait, besides constants. If a launch that may still be running writes one of
    /// these, the call does not overlap.
    pub early_reads: Vec<Buffer>,
    /// The call is left out when both places turn out to have one address.
    pub unless_same: Option<(Place, Place)>,
    /// An input and an output. Binding fails if the caller gave both one address.
    pub apart: Option<(Place, Place)>,
    /// The bytes that it must move, as far as the host knows, for profiles.
    pub traffic: usize,
    /// Makes this a call of the vendor's library. Of `kernel` only the name counts then, and `args` are the addresses
    /// of [`nibble_device::blas::Operands`].
    pub matmul: Option<Box<Matmul>>,
}

impl Call {
    pub fn new(kernel: KernelSpec, grid: [usize; 3], threads: usize) -> Self {
        let (args, early_reads, unless_same, apart) = (Vec::new(), Vec::new(), None, None);
        Self { kernel, grid, threads, shared_bytes: 0, args, early_reads, unless_same, apart, traffic: 0, matmul: None }
    }

    pub fn library(matmul: Matmul) -> Self {
        Self { matmul: Some(Box::new(matmul)), ..Self::new(KernelSpec::new("", "cublaslt_matmul"), [1; 3], 0) }
    }

    /// Where the W of a library call lies, if it is a constant.
    pub fn constant_weights(&self) -> Option<Address> {
        match self.matmul.as_ref().and(self.args.get(1))? {
            Arg::Pointer { place: Some(Place { buffer: Buffer::Constant(address), offset }), .. } => {
                Some(address + *offset as Address)
            }
            _ => None,
        }
    }

    pub fn shared(mut self, bytes: usize) -> Self {
        self.shared_bytes = bytes;
        self
    }

    pub fn traffic(mut self, bytes: usize) -> Self {
        self.traffic = bytes;
        self
    }

    pub fn apart(mut self, input: Place, output: Place) -> Self {
        self.apart = Some((input, output));
        self
    }

    pub fn arg(mut self, arg: Arg) -> Self {
        self.args.push(arg);
        self
    }

    /// A pointer that is read element by element.
    pub fn reads(self, place: impl Into<Option<Place>>) -> Self {
        self.arg(Arg::Pointer { place: place.into(), written: false, align: 1 })
    }

    /// A pointer that is written element by element, and perhaps read.
    pub fn writes(self, place: impl Into<Option<Place>>) -> Self {
        self.arg(Arg::Pointer { place: place.into(), written: true, align: 1 })
    }

    /// A pointer that is read 16 bytes at a time.
    pub fn reads_vectors(self, place: impl Into<Option<Place>>) -> Self {
        self.arg(Arg::Pointer { place: place.into(), written: false, align: 16 })
    }

    /// A pointer that is written 16 bytes at a time, and perhaps read.
    pub fn writes_vectors(self, place: impl Into<Option<Place>>) -> Self {
        self.arg(Arg::Pointer { place: place.into(), written: true, align: 16 })
    }

    /// An `int`. Operators refuse larger sizes first, with a message of their own.
    pub fn int(self, value: usize) -> Self {
        self.arg(Arg::I32(i32::try_from(value).expect("a size above 2^31 reached a 32-bit kernel argument")))
    }

    /// An `i64`.
    pub fn long(self, value: usize) -> Self {
        self.arg(Arg::I64(value as i64))
    }

    pub fn float(self, value: f32) -> Self {
        self.arg(Arg::F32(value))
    }

    pub fn check(self, message: &'static str) -> Self {
        self.arg(Arg::Check(Check { message }))
    }
}
