"""Moves NumPy arrays, bfloat16 included, into and out of ONNX Runtime's values."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime as ort
from onnx import helper

from nibble_models.weights import Array

Arrays = dict[str, Array]
DType = np.dtype[Any]
FP16, BF16, FP32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


def normal(rng: np.random.Generator, dtype: DType, *shape: int, mean: float = 0, std: float = 1) -> Array:
    return (rng.standard_normal(shape, np.float32) * std + mean).astype(dtype)


def on_host(array: Array) -> ort.OrtValue:
    """Shares the array's memory if that is contiguous."""
    array = np.asarray(array, order="C")
    if array.dtype in (BF16, FP8):
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), code)
    return ort.OrtValue.ortvalue_from_numpy(array)


def allocate(shape: Sequence[int], dtype: DType) -> ort.OrtValue:
    return ort.OrtValue.ortvalue_from_shape_and_type(list(shape), helper.np_dtype_to_tensor_dtype(dtype), "cuda", 0)


def overwrite(value: ort.OrtValue, array: Array) -> None:
    assert tuple(value.shape()) == array.shape
    if array.size:
        value.update_inplace(on_host(array))


def upload(array: Array) -> ort.OrtValue:
    value = allocate(array.shape, array.dtype)
    overwrite(value, array)
    return value


def download(value: ort.OrtValue) -> Array:
    """A copy of a value from the host or the device."""
    array = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
    if array.size:
        on_host(array).update_inplace(value)
    return array
