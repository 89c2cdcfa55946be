"""Round-to-nearest int4 quantisation, by the rule of ONNX Runtime's default quantiser."""

import numpy as np

from .weights import Array, Format, Int4


def pack_nibbles(values: Array) -> Array:
    """Packs the last axis two to a byte, low nibble first. An odd row ends in a spare nibble."""
    values = np.pad(values.astype(np.uint8), [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
    return np.asarray(values[..., 0::2] | values[..., 1::2] << 4)


def quantise(matrix: Array, form: Format) -> Int4:
    """Quantises an [N, K] matrix in blocks along K, which is padded with zeros to whole blocks."""
    padded = np.pad(matrix.astype(np.float32), [(0, 0), (0, -matrix.shape[1] % form.block)])
    blocks = padded.reshape(len(matrix), -1, form.block)
    low, high = blocks.min(-1, initial=0), blocks.max(-1, initial=0)
    # Symmetric: the value of the largest size gets code 0, on the longer side of the range, so scales have both signs.
    step = (high - low) / 15 if form.asymmetric else np.where(high > -low, high, low) / -8
    scales = step.astype(form.dtype)
    divisor = np.where(scales == 0, np.inf, scales.astype(np.float32))
    points = np.rint(-low / divisor).clip(0, 15) if form.asymmetric else np.full_like(low, 8)
    codes = np.rint(blocks / divisor[..., None] + points[..., None]).clip(0, 15)
    return Int4(pack_nibbles(codes), scales, pack_nibbles(points) if form.asymmetric else None)
