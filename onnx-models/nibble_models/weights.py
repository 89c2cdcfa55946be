"""What the graph builder needs from a source of weights, and how they are stored."""

from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BLOCKS = (16, 32, 64, 128, 256)
EXPERT_FORMS = ("prepacked", "plain", "mxfp4")


@dataclass(frozen=True)
class Format:
    bf16: bool = False
    dense: bool = False
    """Matrices stay unquantised."""
    block: int = 32
    asymmetric: bool = False
    separate_qkv: bool = False
    """Q, K and V are three projections in place of one."""
    experts: str = "prepacked"
    """One of EXPERT_FORMS. Experts have no zero points."""
    dense_router: bool = False
    """Routers and the gates of shared experts stay unquantised, as `nibble export` leaves them."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(ml_dtypes.bfloat16 if self.bf16 else np.float16)


@dataclass(frozen=True)
class Int4:
    """An [N, K] matrix as MatMulNBits takes it."""

    codes: Array
    """uint8 [N, blocks, block / 2], low nibble first."""
    scales: Array
    """[N, blocks]."""
    zero_points: Array | None
    """uint8 [N, ceil(blocks / 2)]; without them every zero point is 8."""


class Weights(Protocol):
    """Tensors by their names in a Hugging Face checkpoint. A matrix is one or more tensors, stacked along N."""

    def gain(self, name: str, size: int) -> Array: ...

    def bias(self, names: list[str], size: int) -> Array: ...

    def decay(self, name: str, heads: int) -> Array:
        """One of the two float32 parameters of a DeltaNet layer's decay."""
        ...

    def embedding(self, name: str, vocab: int, hidden: int) -> Array: ...

    def dense(self, names: list[str], k: int, n: int) -> Array:
        """The matrix as [K, N]."""
        ...

    def int4(self, names: list[str], k: int, n: int) -> Int4: ...
