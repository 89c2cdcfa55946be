//! A launch whose addresses are still symbolic.

use anyhow::{Result, bail};
use nibble_device::blas::Matmul;
use nibble_device::{Address, Kernel, KernelSpec, Launch, TensorMap};

use crate::params::assertions;
use crate::{Arg, Buffer, Field, Params, Place};

/// Arguments are given in the order of the kernel's `Params`, each by its name there. The kernel is compiled against
/// them ([`Call::checked_kernel`]), so a wrong name, type or order is a compiler's error and costs a step nothing.
///
/// Every kernel calls `await_previous()` in every block, so the engine lets any call overlap the one ahead of it,
/// unless that could disturb `early_reads`.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub kernel: KernelSpec,
    pub grid: [usize; 3],
    pub threads: usize,
    /// A block gets what its kernel declares with `NIBBLE_SHARED_BYTES`, or this much if that is more.
    pub least_shared_bytes: usize,
    pub args: Vec<Field>,
    /// What the kernel reads before its wait, besides constants. If a launch that may still be running writes one of
    /// these, the call does not overlap.
    pub early_reads: Vec<Buffer>,
    /// The kernel lets the next launch start only after its own wait, so all launches before it have ended by then.
    pub releases_after_wait: bool,
    /// The call is left out when both places turn out to have one address. They may be an input and an output.
    pub unless_same: Option<(Place, Place)>,
    /// The bytes that it must move, as far as the host knows, for profiles.
    pub traffic: usize,
    /// Makes this a call of the vendor's library. Of `kernel` only the name counts then, and `args` are the addresses
    /// of [`nibble_device::blas::Operands`].
    pub matmul: Option<Box<Matmul>>,
}

// The methods that take and return a call are inlined: otherwise each of a plan's many arguments would copy it twice.
impl Call {
    pub fn new(kernel: KernelSpec, grid: [usize; 3], threads: usize) -> Self {
        let (args, early_reads, unless_same) = (Vec::with_capacity(32), Vec::new(), None);
        Self {
            kernel,
            grid,
            threads,
            least_shared_bytes: 0,
            args,
            early_reads,
            releases_after_wait: false,
            unless_same,
            traffic: 0,
            matmul: None,
        }
    }

    pub fn library(matmul: Matmul) -> Self {
        Self { matmul: Some(Box::new(matmul)), ..Self::new(KernelSpec::new("", "cublaslt_matmul"), [1; 3], 0) }
    }

    /// Where the W of a library call lies, if it is a constant.
    pub fn constant_weights(&self) -> Option<Address> {
        match self.matmul.as_ref().and_then(|_| self.argument("w"))? {
            Arg::Pointer { place: Some(Place { buffer: Buffer::Constant(address), offset }), .. } => {
                Some(address + *offset as Address)
            }
            _ => None,
        }
    }

    /// The first argument of this name.
    pub fn argument(&self, name: &str) -> Option<&Arg> {
        self.args.iter().find(|field| field.name == name).map(|field| &field.arg)
    }

    /// Every buffer that it names, and whether it writes that.
    pub fn buffers(&self) -> impl Iterator<Item = (Buffer, bool)> {
        self.args.iter().filter_map(|field| match field.arg {
            Arg::Pointer { place: Some(place), written, .. } => Some((place.buffer, written)),
            Arg::TensorMap { place, .. } => Some((place.buffer, false)),
            _ => None,
        })
    }

    /// The kernel as it is to be compiled: with assertions that its `Params` are this call's arguments.
    pub fn checked_kernel(&self) -> KernelSpec {
        KernelSpec { arguments: assertions(&self.args), ..self.kernel.clone() }
    }

    /// The launch of a call outside any plan. Its places are all [`Buffer::Constant`].
    pub fn bound(&self, kernel: Kernel) -> Result<Launch> {
        let mut params = Params::default();
        for Field { name, arg } in &self.args {
            let at = params.push(arg);
            match *arg {
                Arg::Pointer { place: Some(Place { buffer: Buffer::Constant(address), offset }), .. } => {
                    params.set_word(at, address + offset as Address);
                }
                Arg::Pointer { place: Some(_), .. } | Arg::TensorMap { .. } | Arg::Check { .. } => {
                    bail!("the argument {name} of {} needs a plan", self.kernel.name)
                }
                _ => {}
            }
        }
        let [x, y, z] = self.grid.map(u32::try_from);
        let (threads, shared_bytes) = (self.threads.try_into()?, self.least_shared_bytes.try_into()?);
        Ok(Launch { kernel, grid: [x?, y?, z?], threads, shared_bytes, overlap: false, params: params.finish() })
    }

    /// Takes shared memory beyond the kernel's own: for sizes known only now, or to keep other blocks away.
    #[inline]
    pub fn shared_at_least(mut self, bytes: usize) -> Self {
        self.least_shared_bytes = bytes;
        self
    }

    #[inline]
    pub fn traffic(mut self, bytes: usize) -> Self {
        self.traffic = bytes;
        self
    }

    #[inline]
    pub fn arg(mut self, name: &'static str, arg: Arg) -> Self {
        self.args.push(Field { name, arg });
        self
    }

    /// A struct, whose fields `members` appends.
    #[inline]
    pub fn nested(self, name: &'static str, members: impl FnOnce(Self) -> Self) -> Self {
        let start = self.args.len();
        let mut call = members(self.arg(name, Arg::Struct { align: 1 }));
        let align = call.args[start..].iter().map(|field| field.arg.extent().1).max().unwrap_or(1);
        call.args[start].arg = Arg::Struct { align };
        call.arg("", Arg::End { align })
    }

    /// An array, as in `call.array("sizes", sizes, Call::int)`. One of several axes is given in row-major order.
    #[inline]
    pub fn array<T>(
        self,
        name: &'static str,
        elements: impl IntoIterator<Item = T>,
        append: impl Fn(Self, &'static str, T) -> Self,
    ) -> Self {
        let names = std::iter::once(name).chain(std::iter::repeat(""));
        names.zip(elements).fold(self, |call, (name, element)| append(call, name, element))
    }

    /// A struct with these fields. The table of the one-kernel step has thousands, so none of them moves the call.
    pub fn with_struct(self, name: &'static str, fields: impl Iterator<Item = Field>) -> Self {
        self.nested(name, |mut call| {
            call.args.extend(fields);
            call
        })
    }

    /// A pointer to const, which is read element by element.
    #[inline]
    pub fn reads(self, name: &'static str, place: impl Into<Option<Place>>) -> Self {
        self.arg(name, Arg::Pointer { place: place.into(), written: false, align: 1 })
    }

    /// A pointer that is written element by element, and perhaps read.
    #[inline]
    pub fn writes(self, name: &'static str, place: impl Into<Option<Place>>) -> Self {
        self.arg(name, Arg::Pointer { place: place.into(), written: true, align: 1 })
    }

    /// A pointer to const, which is read 16 bytes at a time.
    #[inline]
    pub fn reads_vectors(self, name: &'static str, place: impl Into<Option<Place>>) -> Self {
        self.arg(name, Arg::Pointer { place: place.into(), written: false, align: 16 })
    }

    /// A pointer that is written 16 bytes at a time, and perhaps read.
    #[inline]
    pub fn writes_vectors(self, name: &'static str, place: impl Into<Option<Place>>) -> Self {
        self.arg(name, Arg::Pointer { place: place.into(), written: true, align: 16 })
    }

    /// An `int`, a `u32` or an enum. Operators refuse larger sizes first, with a message of their own.
    #[inline]
    pub fn int(self, name: &'static str, value: usize) -> Self {
        self.arg(name, Arg::I32(i32::try_from(value).expect("a size above 2^31 reached a 32-bit kernel argument")))
    }

    /// An `int` that is 0 or 1.
    #[inline]
    pub fn flag(self, name: &'static str, value: bool) -> Self {
        self.arg(name, Arg::I32(value.into()))
    }

    /// An `i64`.
    #[inline]
    pub fn long(self, name: &'static str, value: usize) -> Self {
        self.arg(name, Arg::I64(value as i64))
    }

    #[inline]
    pub fn float(self, name: &'static str, value: f32) -> Self {
        self.arg(name, Arg::F32(value))
    }

    pub fn tensor_map(self, name: &'static str, place: Place, map: TensorMap) -> Self {
        self.arg(name, Arg::TensorMap { place, map: Box::new(map) })
    }

    /// A `Checker`, with the message of its fault.
    #[inline]
    pub fn check(self, name: &'static str, message: &'static str) -> Self {
        self.arg(name, Arg::Check { message })
    }
}
