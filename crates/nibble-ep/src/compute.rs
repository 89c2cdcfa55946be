//! A fused node: one loaded program, and its steps.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nibble_device::Address;
use nibble_engine::{Arguments, ProgramId};
use nibble_graph::ValueId;
use ort_sys::{OrtKernelContext, OrtMemoryInfoDeviceType, OrtStatusPtr, OrtValue};

use crate::abi::{OrtNodeComputeInfo, VERSION};
use crate::allocator::address_of;
use crate::api::{TensorView, guard, ort, runtime};
use crate::convert::{Source, SourceNode};
use crate::run::Runner;

#[repr(C)]
pub struct FusedNode {
    base: OrtNodeComputeInfo,
    runner: Arc<Runner>,
    program: ProgramId,
    /// For each input of the program, its index in the kernel context. Outputs have the same index in both.
    input_indices: Vec<usize>,
}

impl FusedNode {
    pub fn load(runner: &Arc<Runner>, source: Source<'_>, node: SourceNode<'_>) -> Result<Self> {
        let mut graph = source.convert()?;
        // The fused node lists its arguments in an order of its own.
        let [inputs, outputs] = node.argument_names()?;
        let ids: HashMap<&str, ValueId> =
            graph.values.iter().enumerate().map(|(index, value)| (&*value.name, ValueId(index))).collect();
        let id = |name: &String| ids.get(&**name).copied();
        let variable = |(index, name)| Some((index, id(name).filter(|&id| graph[id].constant.is_none())?));
        let (input_indices, inputs) = inputs.iter().enumerate().filter_map(variable).unzip();
        let output = |name| id(name).with_context(|| format!("no node produces the output '{name}'"));
        graph.outputs = outputs.iter().map(output).collect::<Result<_>>()?;
        graph.inputs = inputs;

        let base = OrtNodeComputeInfo {
            ort_version_supported: VERSION,
            CreateState: create_state,
            Compute: compute,
            ReleaseState: release_state,
        };
        Ok(Self { base, runner: runner.clone(), program: runner.session.load(graph)?, input_indices })
    }
}

/// The tensors of one call of `Compute`.
struct KernelContext<'a> {
    context: *mut OrtKernelContext,
    node: &'a FusedNode,
}

/// # Safety
/// `value` is a valid tensor.
unsafe fn is_on_host(value: *const OrtValue) -> bool {
    let ep = runtime().ep;
    // SAFETY: by this function's condition.
    let kind = unsafe { (ep.MemoryDevice_GetDeviceType)((ep.Value_GetMemoryDevice)(value)) };
    kind == OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_CPU as i32
}

impl Arguments for KernelContext<'_> {
    fn input(&mut self, index: usize) -> Result<(&[usize], Address)> {
        // SAFETY: the context and its values are valid throughout `Compute`.
        let (tensor, on_host) = unsafe {
            let value = ort!(KernelContext_GetInput(self.context, self.node.input_indices[index]) => _)?;
            (TensorView::of(value)?, is_on_host(value))
        };
        ensure!(!on_host, "ONNX Runtime left input {index} in host memory");
        Ok((tensor.shape, address_of(tensor.data, tensor.shape.contains(&0))?))
    }

    fn output(&mut self, index: usize, shape: &[usize]) -> Result<Address> {
        let dims: &[i64] = bytemuck::cast_slice(shape);
        // SAFETY: the context and its values are valid throughout `Compute`.
        let data = unsafe {
            let value = ort!(KernelContext_GetOutput(self.context, index, dims.as_ptr(), dims.len()) => _)?;
            ensure!(!value.is_null(), "ONNX Runtime has no tensor for output {index}");
            ensure!(!is_on_host(value), "ONNX Runtime put output {index} in host memory");
            ort!(GetTensorMutableData(value) => _)?
        };
        address_of(data.cast(), shape.contains(&0))
    }
}

unsafe extern "system" fn create_state(
    this: *mut OrtNodeComputeInfo,
    _context: *mut c_void,
    state: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: `state` is where the result goes.
    unsafe { *state = this.cast() };
    OrtStatusPtr::default()
}

unsafe extern "system" fn compute(
    this: *mut OrtNodeComputeInfo,
    _state: *mut c_void,
    context: *mut OrtKernelContext,
) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `FusedNode`.
    let this = unsafe { &*this.cast::<FusedNode>() };
    guard(|| {
        // SAFETY: the context is valid throughout this call.
        let stream = unsafe { ort!(KernelContext_GetGPUComputeStream(context) => _)? };
        this.runner.step(this.program, &mut KernelContext { context, node: this }, stream)
    })
}

extern "system" fn release_state(_: *mut OrtNodeComputeInfo, _state: *mut c_void) {}
