"""Comparisons with a reference, and of bits."""

import numpy as np

from nibble_models.weights import Array

from .values import BF16, FP16, FP32, DType

# One operator: four steps of the 16-bit formats. fp32 leaves room for the order of a long sum.
TOLERANCE = {FP16: 4 * 2.0**-10, BF16: 4 * 2.0**-7, FP32: 5e-5}
# A whole model rounds dozens of times between its input and its logits.
MODEL_FACTOR = 5


def errors(got: Array, want: Array, floor: float = 0) -> Array:
    """Each element's error, relative to its own size plus the root mean square of its row (at least `floor`).

    A NaN in `want` marks an element that is undefined, and gives 0. Any other that is not finite in `got` gives inf.
    """
    with np.errstate(invalid="ignore"):  # an undefined element may be a signalling NaN
        got, want = np.atleast_1d(got.astype(np.float64), want.astype(np.float64))
    defined = ~np.isnan(want)
    size = np.where(defined, np.abs(want), 0)
    row = np.sqrt((size**2).sum(-1, keepdims=True) / np.maximum(defined.sum(-1, keepdims=True), 1))
    with np.errstate(invalid="ignore"):
        relative = np.abs(got - want) / (size + np.maximum(row, max(floor, 1e-30)))
    return np.where(defined, np.where(np.isfinite(got), relative, np.inf), 0)


def assert_close(got: Array, want: Array, tolerance: float, what: str = "output", floor: float = 0) -> None:
    assert got.shape == want.shape, f"{what} has the wrong shape"
    error = errors(got, want, floor)
    if (wrong := np.argwhere(error > tolerance)).size:
        worst = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
        raise AssertionError(
            f"{what} {got.shape}: {len(wrong)} elements between {wrong.min(0)} and {wrong.max(0)} are off by more "
            f"than {tolerance:.1e}; the worst, {worst}, is {np.atleast_1d(got)[worst]} "
            f"for {np.atleast_1d(want)[worst]} ({error[worst]:.1e})"
        )


def assert_logits_close(got: Array, want: Array, dtype: DType) -> None:
    assert_close(got, want, MODEL_FACTOR * TOLERANCE[dtype], "logits")


def bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def assert_same_bits(got: Array, want: Array, what: str = "output") -> None:
    """Also refuses NaN, since two runs that both went wrong could agree on it."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{what} has the wrong shape or type"
    assert not np.isnan(got).any(), f"{what} holds NaN"
    if (wrong := np.argwhere(bits(got) != bits(want))).size:
        first = tuple(map(int, wrong[0]))
        raise AssertionError(
            f"{what} {got.shape}: {len(wrong)} elements between {wrong.min(0)} and {wrong.max(0)} differ; "
            f"the first, {first}, is {got[first]} for {want[first]}"
        )
