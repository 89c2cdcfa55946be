//! A fused node: one loaded program, and its steps.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nibble_device::Address;
use nibble_engine::{Arguments, Memory, ProgramId, RunMode, Session};
use nibble_graph::ValueId;
use ort_sys::{OrtKernelContext, OrtMemoryInfoDeviceType, OrtStatusPtr, OrtValue};

use crate::abi::{OrtNodeComputeInfo, VERSION};
use crate::allocator::address_of;
use crate::api::{TensorView, guard, ort, runtime, slice};
use crate::convert::{Source, SourceNode};

thread_local! {
    /// The mode of the run on this thread. A step on a worker of the parallel executor gets the default, which is safe.
    pub static RUN_MODE: Cell<RunMode> = const { Cell::new(RunMode::DEFAULT) };
}

#[repr(C)]
pub struct FusedNode {
    base: OrtNodeComputeInfo,
    session: Arc<Session>,
    program: ProgramId,
    /// For each input of the program, its index in the kernel context. Outputs have the same index in both.
    input_indices: Vec<usize>,
}

impl FusedNode {
    pub fn load(session: &Arc<Session>, source: Source<'_>, node: SourceNode<'_>) -> Result<Self> {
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
        Ok(Self { base, session: session.clone(), program: session.load(graph)?, input_indices })
    }
}

/// The tensors of one call of `Compute`.
struct KernelContext<'a> {
    context: *mut OrtKernelContext,
    node: &'a FusedNode,
    /// Device copies of the inputs that came in host memory.
    uploads: Vec<Memory>,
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
        let empty = tensor.shape.contains(&0);
        let address = address_of(tensor.data, empty)?;
        if !on_host || empty {
            return Ok((tensor.shape, address));
        }
        // The `MemcpyFromHost` that ONNX Runtime lends to plugins leaves a CPU node's result in host memory.
        // SAFETY: the tensor is in host memory and has this size.
        let bytes = unsafe { slice(tensor.data, tensor.dtype.bytes(tensor.shape.iter().product())) };
        let upload = Memory::holding(self.node.session.device(), bytes)?;
        let address = upload.address;
        self.uploads.push(upload);
        Ok((tensor.shape, address))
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
    let mut arguments = KernelContext { context, node: this, uploads: Vec::new() };
    guard(|| this.session.run(this.program, &mut arguments, RUN_MODE.get()))
}

extern "system" fn release_state(_: *mut OrtNodeComputeInfo, _state: *mut c_void) {}
