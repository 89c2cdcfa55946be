"""Cases for MatMulNBits, MatMul, Gemm and GatherBlockQuantized."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from nibble_models.weights import Array

from .case import Case, node, slots
from .values import FP16, Arrays, DType, normal

ZeroPoints = Literal["none", "packed", "float"]


def pack(codes: Array, bits: int) -> Array:
    """Packs the last axis, low bits first. Rows are padded to whole bytes with ones, which must be ignored."""
    per_byte = 8 // bits
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_byte)]
    codes = np.pad(codes.astype(np.uint8), padding, constant_values=2**bits - 1)
    packed: Array = np.bitwise_or.reduce([codes[..., i::per_byte] << bits * i for i in range(per_byte)])
    return packed


@dataclass
class Quantised:
    """An [N, K] matrix. Codes past K are junk, and scales have both signs."""

    k: int
    bits: int
    block: int
    zero_points: ZeroPoints
    codes: Array
    scales: Array
    points: Array
    groups: Array
    """The block whose scale and zero point each of the K columns takes."""

    def values(self, rows: Array | slice = slice(None)) -> Array:
        points, scales = (x[rows].astype(np.float64)[..., self.groups] for x in (self.points, self.scales))
        return np.asarray((self.codes[rows][..., : self.k] - points) * scales)

    def constants(self) -> Arrays:
        blocks = self.codes.reshape(len(self.codes), -1, self.block)
        zero = {"none": {}, "packed": {"zero": pack(self.points, self.bits)}, "float": {"zero": self.points}}
        return {"B": pack(blocks, self.bits), "scales": self.scales} | zero[self.zero_points]


def quantised(
    k: int, n: int, dtype: DType = FP16, *, block: int = 32, bits: int = 4, zero_points: ZeroPoints = "none"
) -> Quantised:
    rng, blocks, levels = np.random.default_rng([k, n]), -(-k // block), 2**bits
    codes = rng.integers(0, levels, (n, blocks * block), np.uint8)
    scales = (rng.uniform(0.1, 0.5, (n, blocks)) * rng.choice([-1, 1], (n, blocks)) / levels).astype(dtype)
    points: Array = np.full((n, blocks), levels // 2)
    if zero_points == "packed":
        points = rng.integers(0, levels, (n, blocks))
    elif zero_points == "float":
        points = rng.uniform(0, levels - 1, (n, blocks)).astype(dtype)
    return Quantised(k, bits, block, zero_points, codes, scales, points, np.arange(k) // block)


def sample(size: int, count: int | None) -> Array:
    """Sorted indices that include both ends: all of them, or about `count`."""
    if count is None or size <= count:
        return np.arange(size)
    return np.unique([0, size - 1, *np.random.default_rng(size).choice(size, count)])


def _product_case(nodes: list[Any], constants: Arrays, feeds: Arrays, y: Array, dtype: DType) -> Case:
    defined = y[~np.isnan(y)]
    return Case(
        nodes, constants, feeds, {"Y": y}, dtype, floor=float(np.sqrt((defined**2).sum() / max(defined.size, 1)))
    )


def matmul_nbits(
    a: Array | tuple[int, ...], weight: Quantised, *, bias: bool = False, columns: int | None = None, **attributes: Any
) -> Case:
    """`a` is the input or its leading dimensions. `columns` limits the reference to a sample of that many."""
    rng, dtype, n = np.random.default_rng(1), weight.scales.dtype, len(weight.codes)
    a = normal(rng, dtype, *a, weight.k) if isinstance(a, tuple) else a
    constants, chosen = weight.constants(), sample(n, columns)
    y = np.full((*a.shape[:-1], n), np.nan)
    y[..., chosen] = a.astype(np.float64) @ weight.values(chosen).T
    if (weight.groups != np.arange(weight.k) // weight.block).any():
        constants["g_idx"] = weight.groups.astype(np.int32)
    if bias:
        constants["bias"] = normal(np.random.default_rng(n), dtype, n)
        y += constants["bias"].astype(np.float64)
    sizes: dict[str, Any] = {"K": weight.k, "N": n, "bits": weight.bits, "block_size": weight.block}
    inputs = slots("A B scales zero g_idx bias", constants, {"A": a})
    return _product_case([node("MatMulNBits", inputs, **sizes | attributes)], constants, {"A": a}, y, dtype)


def matmul(lead: tuple[int, ...], k: int, n: int, dtype: DType = FP16) -> Case:
    rng = np.random.default_rng([k, n])
    b, a = normal(rng, dtype, k, n, std=k**-0.5), normal(rng, dtype, *lead, k)
    y = a.astype(np.float64) @ b.astype(np.float64)
    return _product_case([node("MatMul", ["A", "B"])], {"B": b}, {"A": a}, y, dtype)


def given_at_run_time(case: Case) -> Case:
    return replace(case, constants={}, feeds=case.feeds | case.constants)


def gemm(m: int, k: int, n: int, dtype: DType = FP16, *, c: tuple[int, ...] | None = None, **attributes: Any) -> Case:
    """`c` is the shape of the addend."""
    plain = matmul((m,), k, n, dtype)
    a, b, y = plain.feeds["A"], plain.constants["B"], attributes.get("alpha", 1) * plain.expected["Y"]
    constants = {"B": b.T if attributes.get("transB") else b}
    if c is not None:
        constants["C"] = normal(np.random.default_rng(n), dtype, *c)
        y = y + attributes.get("beta", 1) * constants["C"].astype(np.float64)
    feeds = {"A": np.ascontiguousarray(a.T) if attributes.get("transA") else a}
    return _product_case([node("Gemm", ["A", *constants], **attributes)], constants, feeds, y, dtype)


def gather_quantised(ids: Array, table: Quantised) -> Case:
    constants = table.constants()
    constants["B"] = constants["B"].reshape(len(table.codes), -1)
    layout: dict[str, Any] = {"bits": table.bits, "block_size": table.block, "gather_axis": 0, "quantize_axis": 1}
    gather = node("GatherBlockQuantized", slots("B ids scales zero", constants, {"ids": ids}), **layout)
    return Case([gather], constants, {"ids": ids}, {"Y": table.values(ids)}, table.scales.dtype)


def feed_forward(tokens: int, k: int, hidden: int) -> Case:
    """A norm, a gate, and a product with a residual. It is for comparing two runs, and has no answer of its own."""
    rng = np.random.default_rng(4)
    case = matmul_nbits((tokens,), quantised(k, k), columns=2)
    case.constants = {"gain": normal(rng, FP16, k, mean=1, std=0.3)}

    def multiply(x: str, y: str, weight: Quantised) -> Any:
        case.constants |= {f"{y}_{name}": array for name, array in weight.constants().items()}
        sizes = {"K": weight.k, "N": len(weight.codes), "bits": 4, "block_size": 32}
        return node("MatMulNBits", [x, f"{y}_B", f"{y}_scales"], [y], name=y, **sizes)

    up = quantised(k, hidden)
    up.scales = up.scales[::-1] * FP16.type(0.75)
    case.nodes = [
        node("SimplifiedLayerNormalization", ["A", "gain"], ["normalized"], name="norm", epsilon=1e-6),
        multiply("normalized", "gate", quantised(k, hidden)),
        multiply("normalized", "up", up),
        node("Sigmoid", ["gate"], ["sigmoid"], name="sigmoid"),
        node("Mul", ["gate", "sigmoid"], ["active"], name="active"),
        node("Mul", ["active", "up"], ["hidden"], name="hidden"),
        multiply("hidden", "down", quantised(hidden, k)),
        node("Add", ["down", "A"], name="add"),
    ]
    return case
