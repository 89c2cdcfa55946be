//! The ONNX Runtime plugin library.
