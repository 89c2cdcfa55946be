"""Rotary position embedding."""

import numpy as np

from nibble_models.weights import Array

from .case import Case, node
from .values import FP16, Arrays, DType, normal


def tables(rows: int, width: int, dtype: DType) -> Arrays:
    angle = np.arange(rows)[:, None] * 1e4 ** (-np.arange(0, width, 2) / width)
    return {"cos": np.cos(angle).astype(dtype), "sin": np.sin(angle).astype(dtype)}


def rotate(x: Array, positions: Array, table: Arrays, interleaved: bool) -> Array:
    """`x` is [batch, heads, tokens, head size] and `positions` [batch, tokens]. Channels past the table's stay."""
    cos, sin = (table[name][positions][:, None].astype(np.float64) for name in ("cos", "sin"))
    i = np.arange(cos.shape[-1])
    a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + len(i))
    y = x.copy()
    y[..., a], y[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
    return y


def rotary_embedding(positions: Array, dtype: DType = FP16, *, interleaved: bool = False) -> Case:
    """Rotates 32 of 80 channels for 2 x 3 tokens. A one-element `positions` is the first token's position."""
    x, constants = normal(np.random.default_rng(4), dtype, 2, 3, 4 * 80), tables(64, 32, dtype)
    at = positions if positions.ndim == 2 else np.tile(positions + np.arange(3), (2, 1))
    heads = x.astype(np.float64).reshape(2, 3, 4, 80).transpose(0, 2, 1, 3)
    y = rotate(heads, at, constants, interleaved).transpose(0, 2, 1, 3).reshape(x.shape)
    inputs = ["X", "positions", "cos", "sin"]
    rotation = node("RotaryEmbedding", inputs, num_heads=4, rotary_embedding_dim=32, interleaved=int(interleaved))
    return Case([rotation], constants, {"X": x, "positions": positions}, {"Y": y}, dtype)
