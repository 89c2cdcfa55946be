"""Cases for the normalisations."""

import numpy as np

from nibble_models.weights import Array

from .case import Case, node, slots
from .values import FP16, DType, normal


def rms(x: Array, gain: Array, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain.astype(np.float64))


def rms_norm(
    shape: tuple[int, ...],
    dtype: DType = FP16,
    *,
    skip: bool = False,
    keep_sum: bool = True,
    bias: bool = False,
    row_sizes: tuple[float, ...] = (1,),
    epsilon: float = 1e-6,
) -> Case:
    """`row_sizes` scales the rows along the last axis but one."""
    rng, sizes = np.random.default_rng(3), np.array(row_sizes, np.float32)[:, None]
    constants = {"gain": normal(rng, dtype, shape[-1], mean=1, std=0.3)}
    if bias:
        constants["bias"] = normal(rng, dtype, shape[-1])
    feeds = {name: (normal(rng, dtype, *shape) * sizes).astype(dtype) for name in ("X", "skip")[: 1 + skip]}
    total = np.sum([x.astype(np.float64) for x in feeds.values()], 0) + constants.get("bias", np.zeros(1)).astype(float)
    expected = {"Y": rms(total, constants["gain"], epsilon)}
    if not skip:
        norm = node("SimplifiedLayerNormalization", ["X", "gain"], epsilon=epsilon, axis=-1, stash_type=1)
        return Case([norm], constants, feeds, expected, dtype)
    inputs, outputs = slots("X skip gain bias", constants, feeds), ["Y", "", "", "sum"] if keep_sum else ["Y"]
    norm = node("SkipSimplifiedLayerNormalization", inputs, outputs, epsilon=epsilon)
    return Case([norm], constants, feeds, expected | ({"sum": total} if keep_sum else {}), dtype)
