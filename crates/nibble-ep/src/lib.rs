//! The ONNX Runtime plugin library: the C ABI, and nothing else.
//!
//! Every callback trusts what ONNX Runtime's headers promise: that its pointers are valid until it returns, and that
//! `this` is an object that this library handed out. No panic leaves a callback.

mod abi;
mod allocator;
mod api;
mod borrower;
mod boundary;
mod compute;
mod convert;
mod custom_ops;
mod devices;
mod exports;
mod factory;
mod heap;
mod memcpy;
mod provider;
mod queue;
mod replay;
mod run;
mod transfer;

use std::ffi::CStr;
use std::sync::{Mutex, MutexGuard, PoisonError};

const NAME: &CStr = c"NibbleExecutionProvider";
/// Registered under this name, the library takes it. onnxruntime-genai keeps its tensors on the GPU for no other.
const CUDA_NAME: &CStr = c"CUDAExecutionProvider";
/// Registered under a name that starts with this, the library takes it, and those who look for [`NAME`] pass it over.
const PRIVATE_NAME: &CStr = c"NibblePrivateExecutionProvider";

/// Locks even after a panic, which a callback has caught and reported.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
