//! A GPU's calls of cuBLASLt.

use std::ffi::c_void;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context as _, Result};
use cudarc::driver::sys::CUstream;

use super::context::{Context, Handle};
use super::cublaslt::CublasLt;
use super::device::CudaDevice;
use super::{graph, lock};
use crate::blas::{Algorithm, Blas, Matmul, Operands, WORKSPACE_BYTES};
use crate::{Address, Device, Kernel, Launch};

/// The library may load a module in any call, which could spoil another thread's recording. So every call is made
/// with the context's capture stream held.
pub struct Products {
    library: &'static CublasLt,
    handle: Handle<c_void>,
    /// By the index of [`Kernel::library_call`].
    calls: Mutex<Vec<(Matmul, Algorithm)>>,
}

impl Products {
    pub fn open(context: &Context) -> Result<Self> {
        let (_bound, _no_capture) = (context.bind()?, context.capture());
        let library = CublasLt::find(context.driver.major)?;
        Ok(Self { library, handle: library.handle()?, calls: Mutex::default() })
    }

    /// The context is current. `stream` is its queue, or else the caller holds its capture stream.
    pub fn launch(&self, context: &Context, stream: CUstream, index: usize, launch: &Launch) -> Result<()> {
        let (matmul, algorithm) = *lock(&self.calls).get(index).context("no such library call")?;
        let _no_capture = (stream == context.queue()).then(|| context.capture());
        let operands = Operands::of(launch)?;
        self.library
            .multiply(&self.handle, &matmul, &algorithm, operands, stream)
            .with_context(|| format!("{matmul:?}"))
    }
}

impl CudaDevice {
    fn products(&self) -> &Products {
        self.gpu.products.get().expect("`Device::blas` has opened the library")
    }
}

impl Blas for CudaDevice {
    fn identity(&self) -> String {
        let info = &self.gpu.info;
        format!(
            "{}, sm_{}, {} SMs, cuBLASLt {}",
            info.name,
            info.arch,
            info.multiprocessors,
            self.products().library.version
        )
    }

    fn candidates(&self, matmul: &Matmul, most: usize) -> Result<Vec<Algorithm>> {
        let (context, Products { library, handle, .. }) = (&self.gpu.context, self.products());
        let (_bound, _no_capture) = (context.bind()?, context.capture());
        library.candidates(handle, matmul, most)
    }

    fn time(&self, matmul: &Matmul, algorithm: Algorithm, warm_ups: &[Address], timed: &[Address]) -> Result<Duration> {
        let (context, Products { library, handle, .. }) = (&self.gpu.context, self.products());
        let Matmul { batch, tokens, n, k, x, element, .. } = *matmul;
        let room = |elements: i64| (elements as usize * element.bytes()).next_multiple_of(256);
        let x_bytes = room((batch - 1) * x.batch + x.outer * if x.k_inner { tokens } else { k });
        let zeroed = x_bytes + room(batch * tokens * n);
        let x = self.allocate(zeroed + WORKSPACE_BYTES)?;
        let (y, workspace) = (x + x_bytes as Address, x + zeroed as Address);
        let multiply = |weights: &[Address], stream| {
            let one = |&w| library.multiply(handle, matmul, &algorithm, Operands { x, w, y, workspace }, stream);
            weights.iter().try_for_each(one)
        };
        let measure = || {
            self.zero(x, zeroed)?;
            let (_bound, no_capture) = (context.bind()?, context.capture());
            multiply(warm_ups, context.queue())?;
            drop(no_capture);
            Ok(graph::time_spans(context, 1, |_, stream| multiply(timed, stream))?[0])
        };
        let time = measure();
        self.free(x).and(time)
    }

    fn kernel(&self, matmul: &Matmul, algorithm: Algorithm) -> Kernel {
        let (mut calls, call) = (lock(&self.products().calls), (*matmul, algorithm));
        Kernel::library_call(calls.iter().position(|known| *known == call).unwrap_or_else(|| {
            calls.push(call);
            calls.len() - 1
        }))
    }
}
