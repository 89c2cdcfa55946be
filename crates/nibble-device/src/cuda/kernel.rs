//! Loads and launches kernels.

use std::ffi::CString;
use std::mem;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result, ensure};
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUgraphExec, CUgraphNode, CUstream};

use super::context::{Context, Handle};
use super::cubin::{declared_shared_bytes, is_cooperative};
use super::products::Products;
use crate::table::{KernelTable, PaddedParams, Signature};
use crate::{DeviceInfo, Launch};

/// A GPU and the kernels that it has loaded, which stay for the life of the process.
pub struct Gpu {
    pub context: Context,
    pub info: DeviceInfo,
    pub kernels: KernelTable<Function>,
    pub products: OnceLock<Products>,
}

pub struct Function {
    raw: Handle<sys::CUfunc_st>,
    signature: Signature,
}

impl Gpu {
    pub fn load(&self, name: &str, cubin: &[u8]) -> Result<Function> {
        let (_bound, _no_capture) = (self.context.bind()?, self.context.capture());
        let (mut module, mut raw, symbol) = (null_mut(), null_mut(), CString::new(format!("nibble_{name}"))?);
        let (mut fixed_shared, mut max_threads, mut params) = (0, 0, None);
        // SAFETY: the image is a whole CUBIN, the pointers are valid, and the driver has each function called.
        unsafe {
            call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&mut raw, module, symbol.as_ptr()))?;
            call!(cuFuncGetAttribute(&mut fixed_shared, Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, raw))?;
            call!(cuFuncGetAttribute(&mut max_threads, Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, raw))?;
            let dynamic_shared = self.info.shared_per_block as i32 - fixed_shared;
            call!(cuFuncSetAttribute(raw, Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_shared))?;
            // Kernels share a multiprocessor only if they split its memory between cache and shared memory alike.
            call!(cuFuncSetAttribute(raw, Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))?;
            if self.context.driver.at_least(12, 4) {
                let (mut offset, mut size) = (0, 0);
                call!(cuFuncGetParamInfo(raw, 0, &mut offset, &mut size))?;
                // The driver does not tell the alignment, so allow the largest that the size can have.
                params = Some((size, 1 << size.trailing_zeros().min(7)));
            }
        }
        let signature = Signature {
            name: name.into(),
            params,
            max_threads: max_threads as u32,
            shared_bytes: declared_shared_bytes(cubin)?,
            cooperative: is_cooperative(cubin)?,
        };
        Ok(Function { raw: Handle(raw), signature })
    }

    fn check(&self, launch: &Launch) -> Result<Arc<Function>> {
        let function = self.kernels.get(launch.kernel)?;
        function.signature.check(launch, &self.info)?;
        let name = &function.signature.name;
        ensure!(!launch.overlap || self.info.arch >= 90, "kernel {name} is to overlap, which needs sm_90 or later");
        Ok(function)
    }

    /// The context is current. The launch overlaps only if `may_overlap`.
    pub fn launch(&self, stream: CUstream, launch: &Launch, may_overlap: bool) -> Result<()> {
        if let Some(index) = launch.kernel.library_index() {
            return self.products.get().context("cuBLASLt is not loaded")?.launch(&self.context, stream, index, launch);
        }
        let (function, params) = (self.check(launch)?, PaddedParams::new(launch));
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            // SAFETY: zeros are valid for this C union.
            value: unsafe { mem::zeroed() },
        };
        // A cooperative launch needs every multiprocessor to itself, so it has nothing to gain from overlap.
        if function.signature.cooperative {
            attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
            attribute.value.cooperative = 1;
        } else {
            attribute.value.programmaticStreamSerializationAllowed = 1;
        }
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.signature.shared_bytes_of(launch),
            hStream: stream,
            attrs: &mut attribute,
            numAttrs: (function.signature.cooperative || (launch.overlap && may_overlap)).into(),
        };
        let mut arguments = [params.as_ptr().cast_mut().cast()];
        // SAFETY: the kernel has one parameter, no larger than the buffer, which the driver copies during the call.
        unsafe { call!(cuLaunchKernelEx(&config, function.raw.0, arguments.as_mut_ptr(), null_mut())) }
            .with_context(|| format!("kernel {} cannot be launched", function.signature.name))
    }

    /// # Safety
    /// The context is current, and `node` is a kernel of the live graph from which `executable` was made.
    pub unsafe fn patch(&self, executable: CUgraphExec, node: CUgraphNode, launch: &Launch) -> Result<()> {
        let (function, params) = (self.check(launch)?, PaddedParams::new(launch));
        let mut arguments = [params.as_ptr().cast_mut().cast()];
        let settings = sys::CUDA_KERNEL_NODE_PARAMS {
            func: function.raw.0,
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.signature.shared_bytes_of(launch),
            kernelParams: arguments.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        };
        // SAFETY: by this function's conditions, and as in `launch`.
        unsafe { call!(cuGraphExecKernelNodeSetParams_v2(executable, node, &settings)) }
            .with_context(|| format!("kernel {} cannot be patched", function.signature.name))
    }
}
