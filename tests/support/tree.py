"""A NumPy model of the tree product, and graphs that compute it."""

from typing import Any

import numpy as np

from nibble_models.weights import Array

from .case import Case, node
from .values import BF16

LEAF = 32


def tree_product(a: Array, b: Array) -> Array:
    """`a @ b` by the tree's definition. It has the kernels' bits wherever the sum within each leaf is exact."""
    a, b = a.astype(np.float64), b.astype(np.float64)

    def total(low: int, high: int) -> Array:
        if high - low <= 1:
            k = slice(low * LEAF, high * LEAF)
            return np.asarray(a[..., k] @ b[..., k, :]).astype(np.float32).astype(BF16)
        middle = low + (high - low) // 2
        return add(total(low, middle), total(middle, high))

    return add(total(0, -(-a.shape[-1] // LEAF)), np.zeros((), BF16))


def add(left: Array, right: Array) -> Array:
    """The bf16 sum. fp32 has over twice the digits, so rounding to it first changes nothing."""
    return (left.astype(np.float32) + right.astype(np.float32)).astype(BF16)


def exact(rng: np.random.Generator, *shape: int) -> Array:
    """Multiples of 1/64 up to 2. A leaf of their products is exact in fp32, and too long for bf16."""
    return (rng.integers(-128, 129, shape) / 64).astype(BF16)


def tree_gemm(**attributes: Any) -> bytes:
    """A model of one TreeGemm node, Y from A and B of any size."""
    matrix = np.zeros((1, 1), BF16)
    nodes = [node("TreeGemm", ["A", "B"], domain="ai.nibble", **attributes)]
    return Case(nodes, {}, {"A": matrix, "B": matrix}, {"Y": matrix}, BF16).model()
