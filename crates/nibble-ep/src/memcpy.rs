//! The nodes that ONNX Runtime puts where a tensor passes between the CPU provider and the GPU.
//!
//! The kernels that it lends to plugins will not do. They leave a CPU node's result in host memory, where the CUDA
//! provider's kernels cannot read it, and they hide the stream on which those run.

use std::ffi::{CStr, c_void};

use anyhow::Result;
use ort_sys::{OrtKernelContext, OrtKernelInfo, OrtMemType, OrtStatusPtr};

use crate::abi::{OrtKernelImpl, OrtKernelRegistry, VERSION};
use crate::api::{TensorView, check, guard, ort, result_of, runtime};
use crate::run::with_run;
use crate::transfer::Transfer;

/// It has no state, so one serves every node.
#[repr(C)]
struct Kernel {
    base: OrtKernelImpl,
    transfer: &'static Transfer,
}

/// Never freed.
pub fn create_registry(provider: &CStr, transfer: &'static Transfer) -> Result<*const OrtKernelRegistry> {
    let base = OrtKernelImpl {
        ort_version_supported: VERSION,
        flags: 0,
        Compute: compute,
        Release: release,
        packing: [None; 2],
    };
    let (ep, kernel) = (runtime().ep, Box::into_raw(Box::new(Kernel { base, transfer })));
    // SAFETY: the strings are C strings, and the registry copies each definition.
    unsafe {
        let registry = result_of(|out| (ep.CreateKernelRegistry)(out))?;
        for (operator, put_on_host, side) in [
            (c"MemcpyFromHost", ep.KernelDefBuilder_SetInputMemType, OrtMemType::OrtMemTypeCPUInput),
            (c"MemcpyToHost", ep.KernelDefBuilder_SetOutputMemType, OrtMemType::OrtMemTypeCPUOutput),
        ] {
            let builder = result_of(|out| (ep.CreateKernelDefBuilder)(out))?;
            let build = || {
                check((ep.KernelDefBuilder_SetOperatorType)(builder, operator.as_ptr()))?;
                check((ep.KernelDefBuilder_SetDomain)(builder, c"".as_ptr()))?;
                check((ep.KernelDefBuilder_SetSinceVersion)(builder, 1, i32::MAX))?;
                check((ep.KernelDefBuilder_SetExecutionProvider)(builder, provider.as_ptr()))?;
                check(put_on_host(builder, 0, side))?;
                result_of(|out| (ep.KernelDefBuilder_Build)(builder, out))
            };
            let definition = build();
            (ep.ReleaseKernelDefBuilder)(builder);
            let definition = definition?;
            let added = check((ep.KernelRegistry_AddKernel)(registry, definition, create, kernel.cast()));
            (ep.ReleaseKernelDef)(definition);
            added?;
        }
        Ok(registry)
    }
}

unsafe extern "system" fn create(
    kernel: *mut c_void,
    _: *const OrtKernelInfo,
    result: *mut *mut OrtKernelImpl,
) -> OrtStatusPtr {
    // SAFETY: `result` is where the result goes, and a `Kernel` starts with an `OrtKernelImpl`.
    unsafe { *result = kernel.cast() };
    OrtStatusPtr::default()
}

unsafe extern "system" fn compute(this: *mut OrtKernelImpl, context: *mut OrtKernelContext) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `Kernel`, and the context and its values are valid throughout this call.
    guard(|| unsafe {
        let stream = ort!(KernelContext_GetGPUComputeStream(context) => _)?;
        with_run(|run| run.meet(stream))?;
        let from = ort!(KernelContext_GetInput(context, 0) => _)?;
        let dims: &[i64] = bytemuck::cast_slice(TensorView::of(from)?.shape);
        let to = ort!(KernelContext_GetOutput(context, 0, dims.as_ptr(), dims.len()) => _)?;
        (*this.cast::<Kernel>()).transfer.copy_all(&[to], &[from])
    })
}

extern "system" fn release(_: *mut OrtKernelImpl) {}
