"""The packed cache formats of docs/kv-cache.md, in float64."""

import functools
import math

import numpy as np

from nibble_models.weights import Array

BITS = {"turbo2": 2, "turbo3": 3, "turbo4": 4, "q8": 8}
FORMATS = list(BITS)
LARGEST_SCALE = 65504
_D1, _D2 = 0x49F250A9A4C63BBB42F85949E46A0359, 0xBEA56562B7A5357A3F628FDC16ACEE90


def padded(size: int) -> int:
    return max(64, 1 << (size - 1).bit_length())


def header_bytes(form: str) -> int:
    return 2 if BITS[form] < 4 else 4


def row_bytes(form: str, size: int) -> int:
    return header_bytes(form) + padded(size) * BITS[form] // 8


@functools.cache
def rotation(size: int) -> Array:
    """R, of shape [padded size, size]."""
    count, hadamard = padded(size), np.ones((1, 1))
    while len(hadamard) < count:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    before, after = (
        np.array([1 - 2 * (signs >> i & 1) for i in range(count)]) for signs in (_D2 << 128 | _D1, _D1 << 128 | _D2)
    )
    return np.asarray((after[:, None] * hadamard * before / math.sqrt(count))[:, :size])


@functools.cache
def lloyd_max(bits: int) -> Array:
    """The centroids for a standard normal, by Lloyd's iteration."""
    centroids = np.linspace(-2.5, 2.5, 1 << bits)
    for _ in range(2000):
        edges = np.array([-np.inf, *(centroids[1:] + centroids[:-1]) / 2, np.inf])
        mass = np.diff([math.erf(edge / math.sqrt(2)) / 2 for edge in edges])
        centroids = -np.diff(np.exp(-(edges**2) / 2)) / math.sqrt(2 * math.pi) / mass
    return centroids


def levels(form: str, size: int) -> Array:
    """What each code stands for, in units of the row's scale."""
    return (np.arange(256) - 128) / 127 if form == "q8" else lloyd_max(BITS[form]) / math.sqrt(padded(size))


def _fields(form: str) -> list[tuple[int, int]]:
    """The lowest bit and the width of each part of a code. A part of all codes is stored before the next part."""
    return [(0, 2), (2, 1)] if form == "turbo3" else [(0, BITS[form])]


def pack(form: str, scales: Array, codes: Array) -> Array:
    parts = [
        scales.astype("<f2")[..., None].view(np.uint8),
        np.zeros((*scales.shape, header_bytes(form) - 2), np.uint8),
    ]
    for lowest, width in _fields(form):
        bits = codes.astype(np.uint8)[..., None] >> np.arange(lowest, lowest + width, dtype=np.uint8) & 1
        parts.append(np.packbits(bits.reshape(*scales.shape, codes.shape[-1] * width), -1, "little"))
    return np.concatenate(parts, -1)


def unpack(form: str, rows: Array) -> tuple[Array, Array]:
    """The scales and the codes."""
    bits = np.unpackbits(rows[..., header_bytes(form) :], -1, bitorder="little")
    count = bits.shape[-1] // BITS[form]
    codes = np.zeros((*rows.shape[:-1], count), np.int64)
    for lowest, width in _fields(form):
        part = bits[..., lowest * count : (lowest + width) * count].reshape(*codes.shape, width)
        codes += part @ (1 << np.arange(lowest, lowest + width))
    return np.ascontiguousarray(rows[..., :2]).view("<f2")[..., 0].astype(np.float64), codes


def measured(form: str, x: Array) -> tuple[Array, Array]:
    """Each vector's norm (for q8, its largest rotated magnitude), and the rotated vector in units of that."""
    rotated = x.astype(np.float64) @ rotation(x.shape[-1]).T
    size = np.abs(rotated).max(-1) if form == "q8" else np.linalg.norm(rotated, axis=-1)
    return size, rotated / np.maximum(size, 1e-300)[..., None]


def scales_for(form: str, x: Array, codes: Array) -> Array:
    size = measured(form, x)[0]
    if form != "q8":
        size = size / np.linalg.norm(levels(form, x.shape[-1])[codes], axis=-1)
    return np.asarray(np.minimum(size, LARGEST_SCALE))


def encode(form: str, x: Array) -> Array:
    """[..., head size] to uint8 [..., bytes]."""
    table = levels(form, x.shape[-1])
    codes = np.searchsorted((table[1:] + table[:-1]) / 2, measured(form, x)[1], "right")
    scales = scales_for(form, x, codes).astype(np.float16)
    return pack(form, scales, np.where(scales[..., None] == 0, 0, codes))


def decode(form: str, rows: Array, size: int) -> Array:
    """uint8 [..., bytes] to the vectors that attention sees, [..., size]."""
    scales, codes = unpack(form, rows)
    return np.asarray((scales[..., None] * levels(form, size)[codes]) @ rotation(size))
