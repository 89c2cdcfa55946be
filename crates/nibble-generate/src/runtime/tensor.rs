//! Tensors in host or device memory, with views and copies, which the `ort` crate lacks for a plugin's memory.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use nibble_graph::DataType;
use ort::AsPointer;
use ort::environment::Environment;
use ort::memory::Allocator;
use ort::sys::OrtValue;
use ort::value::{DynTensor, TensorElementType};

use super::{call, log};

/// Where tensors are allocated.
#[derive(Clone)]
pub struct Location {
    environment: Environment,
    allocator: Arc<Mutex<Allocator>>,
    on_host: bool,
    pub(super) is_emulated: bool,
}

impl Location {
    pub(super) fn new(environment: &Environment, allocator: Allocator) -> Self {
        let on_host = allocator.memory_info().is_cpu_accessible();
        Self {
            environment: environment.clone(),
            allocator: Arc::new(Mutex::new(allocator)),
            on_host,
            is_emulated: false,
        }
    }

    fn allocator(&self) -> MutexGuard<'_, Allocator> {
        self.allocator.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_emulated(&self) -> bool {
        self.is_emulated
    }

    pub fn is_host(&self) -> bool {
        self.on_host
    }

    /// Host memory is zeroed, and device memory is not.
    pub fn allocate(&self, dtype: DataType, shape: &[usize]) -> Result<Tensor> {
        let too_large =
            || format!("cannot allocate a {dtype} tensor of {shape:?}; use a smaller batch or fewer tokens");
        let bits = shape.iter().try_fold(dtype.bits(), |bits, &size| bits.checked_mul(size)).with_context(too_large)?;
        let value = DynTensor::new(&self.allocator(), element_type(dtype)?, signed(shape));
        let value = value.map_err(log::explain).with_context(too_large)?;
        ensure!(bits == 0 || !value.data_ptr().is_null(), too_large());
        Ok(self.adopt(value, dtype, shape))
    }

    /// `value` must have this location, type and shape.
    pub(super) fn adopt(&self, value: DynTensor, dtype: DataType, shape: &[usize]) -> Tensor {
        Tensor { value: Arc::new(value), _owner: None, dtype, shape: shape.to_vec(), location: self.clone() }
    }
}

/// A handle: clones and views share their memory and keep it alive.
#[derive(Clone)]
pub struct Tensor {
    value: Arc<DynTensor>,
    _owner: Option<Arc<Tensor>>,
    pub dtype: DataType,
    pub shape: Vec<usize>,
    location: Location,
}

impl Tensor {
    fn bytes(&self) -> usize {
        self.dtype.bytes(self.shape.iter().product())
    }

    pub(super) fn ptr(&self) -> *const OrtValue {
        self.value.ptr()
    }

    /// The elements from `first` on, under another shape.
    pub fn view(&self, first: usize, shape: &[usize]) -> Result<Self> {
        self.view_as(first, self.dtype, shape)
    }

    /// The memory from element `first` on, under another type and shape.
    pub(crate) fn view_as(&self, first: usize, dtype: DataType, shape: &[usize]) -> Result<Self> {
        let (offset, bytes) = (self.dtype.bytes(first), dtype.bytes(shape.iter().product()));
        assert!(offset + bytes <= self.bytes(), "a view lies within its tensor");
        let data = self.value.data_ptr().cast::<u8>().wrapping_add(offset).cast_mut();
        // SAFETY: the bytes lie within this tensor, which the view keeps alive.
        let value = unsafe { borrow(&self.location.allocator(), data, dtype, shape) }?;
        Ok(Self { _owner: Some(Arc::new(self.clone())), ..self.location.adopt(value, dtype, shape) })
    }

    /// Where these of its bytes start on the device.
    pub(super) fn device_address(&self, bytes: Range<usize>) -> u64 {
        assert!(!self.location.on_host && bytes.end <= self.bytes(), "the bytes lie within a tensor on the device");
        self.value.data_ptr() as u64 + bytes.start as u64
    }

    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        // SAFETY: the host's side of an upload is only read.
        unsafe { self.copy(bytes.as_ptr().cast_mut(), bytes.len(), Direction::FromHost) }
    }

    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the slice is writable and borrowed for the whole copy.
        unsafe { self.copy(bytes.as_mut_ptr(), bytes.len(), Direction::ToHost) }
    }

    /// Reads into a buffer of any size. One that is used again spares the page faults of a new one.
    pub fn read_into(&self, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.resize(self.bytes(), 0);
        self.read(bytes)
    }

    /// Writes an int32 or int64 tensor.
    pub fn write_integers(&self, elements: impl Iterator<Item = usize>) -> Result<()> {
        match self.dtype {
            DataType::I32 => self.write(bytemuck::cast_slice(&elements.map(|x| x as i32).collect::<Vec<_>>())),
            _ => self.write(bytemuck::cast_slice(&elements.map(|x| x as i64).collect::<Vec<_>>())),
        }
    }

    pub fn zero(&self) -> Result<()> {
        // A copy goes to the plugin library that was registered first. Two libraries share a GPU, but each has an
        // emulator of its own, which refuses the other's memory.
        if self.location.is_emulated && self.bytes() > 0 {
            // SAFETY: the emulator's memory is the host's, and it runs nothing between calls.
            unsafe { ptr::write_bytes(self.value.data_ptr().cast_mut().cast::<u8>(), 0, self.bytes()) };
            return Ok(());
        }
        self.write(&vec![0; self.bytes()])
    }

    /// # Safety
    /// `host` must be valid for `length` bytes, and writable if the direction is to the host.
    unsafe fn copy(&self, host: *mut u8, length: usize, direction: Direction) -> Result<()> {
        assert_eq!(length, self.bytes(), "a copy covers the whole tensor");
        if length == 0 {
            return Ok(());
        }
        // SAFETY: both sides have `length` bytes, and a copy without a stream is done with the host's when it returns.
        unsafe {
            if self.location.on_host {
                let (source, target) = direction.order(host, self.value.data_ptr().cast_mut().cast());
                ptr::copy_nonoverlapping(source, target, length);
            } else {
                let host = borrow(&Allocator::default(), host, self.dtype, &self.shape)?;
                let (source, mut target) = direction.order(host.ptr(), self.ptr());
                let environment = self.location.environment.ptr().cast_mut();
                call!(CopyTensors(environment, &source, &mut target, ptr::null_mut(), 1)).map_err(log::explain)?;
            }
        }
        Ok(())
    }
}

enum Direction {
    FromHost,
    ToHost,
}

impl Direction {
    /// The source and the target.
    fn order<T>(self, host: T, tensor: T) -> (T, T) {
        match self {
            Self::FromHost => (host, tensor),
            Self::ToHost => (tensor, host),
        }
    }
}

/// A tensor over memory that it does not own.
///
/// # Safety
/// `data` must be memory of the allocator's device that holds such a tensor and outlives the result.
unsafe fn borrow(allocator: &Allocator, data: *mut u8, dtype: DataType, shape: &[usize]) -> Result<DynTensor> {
    let (info, bytes) = (allocator.memory_info().ptr(), dtype.bytes(shape.iter().product()));
    let (dims, kind, mut value) = (signed(shape), element_type(dtype)?.into(), ptr::null_mut());
    // SAFETY: the caller vouches for the memory, and the new value is ours to release.
    unsafe {
        call!(CreateTensorWithDataAsOrtValue(info, data.cast(), bytes, dims.as_ptr(), dims.len(), kind, &mut value))?;
        Ok(DynTensor::from_ptr(NonNull::new(value).context("ONNX Runtime returned no tensor")?, Some(allocator)))
    }
}

fn signed(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

const TYPES: [(DataType, TensorElementType); 8] = [
    (DataType::F32, TensorElementType::Float32),
    (DataType::F16, TensorElementType::Float16),
    (DataType::BF16, TensorElementType::Bfloat16),
    (DataType::F8, TensorElementType::Float8E4M3FN),
    (DataType::I8, TensorElementType::Int8),
    (DataType::U8, TensorElementType::Uint8),
    (DataType::I32, TensorElementType::Int32),
    (DataType::I64, TensorElementType::Int64),
];

fn element_type(dtype: DataType) -> Result<TensorElementType> {
    let known = TYPES.iter().find(|known| known.0 == dtype);
    Ok(known.with_context(|| format!("a model's inputs and outputs cannot be {dtype}"))?.1)
}

pub(super) fn data_type(element: TensorElementType) -> Result<DataType> {
    let known = TYPES.iter().find(|known| known.1 == element);
    Ok(known.with_context(|| format!("a model's outputs cannot be {element}"))?.0)
}
