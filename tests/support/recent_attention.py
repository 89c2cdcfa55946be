"""Cases for format version 2 of the packed cache.

The past's exact rows are drawn apart from its packed ones. So a query that takes a token from the wrong one of the two
is far off, and not by a rounding error. Only the oldest key that a step sees exactly has the packed one's signs, by
which the operator knows that the sequence has not gone back too far.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nibble_models.weights import Array

from . import packed
from .attention import CACHES
from .case import Case
from .compare import TOLERANCE, assert_close, assert_same_bits, bits
from .packed_attention import PackedAttention
from .paged_attention import Ragged
from .provider import Bound, Session
from .values import FP16, Arrays, normal

FIRST, SPARE = 4, 16
STATES = CACHES | {"present_recent": "past_recent"}


@dataclass(frozen=True)
class RecentAttention(PackedAttention):
    recent: int = 24

    def held(self, length: int) -> tuple[Array, Array]:
        """The positions that have exact rows after `length` tokens, and those rows."""
        at, ring = np.arange(length), self.recent + SPARE
        at = at[(at < FIRST) | (at >= length - ring)]
        return at, np.where(at < FIRST, at, FIRST + (at - FIRST) % ring)

    def match_oldest_key(self, exact: Array, keys: Array, start: int) -> None:
        """Gives the oldest key that a step from `start` sees exactly the signs of its packed one."""
        at, rows = self.held(start)
        if (oldest := max(start + 1 - self.recent, FIRST)) < start:
            key = exact[:, rows[at == oldest].item(), : packed.padded(self.size)]
            codes = packed.unpack(self.keys, keys[:, oldest])[1]
            np.copysign(key, packed.levels(self.keys, self.size)[codes].astype(FP16), out=key)

    def case(self, lengths: Sequence[int], new: int, *, attributes: dict[str, Any] | None = None, **step: Any) -> Case:
        version = {"format_version": 2, "recent_tokens": self.recent}
        case = super().case(lengths, new, attributes=version | (attributes or {}), **step)
        rng, width = np.random.default_rng([7, new, *lengths]), 2 * packed.padded(self.size)
        past = np.full((len(lengths), self.kv_heads, FIRST + self.recent + SPARE, width), np.nan, FP16)
        for b, length in enumerate(lengths):
            start = 0 if case.feeds["total"] == new else length - new
            _, rows = self.held(start)
            vectors = normal(rng, FP16, self.kv_heads, len(rows), 2, self.size) @ packed.rotation(self.size).T
            past[b][:, rows] = vectors.reshape(self.kv_heads, len(rows), width)
            self.match_oldest_key(past[b], case.feeds["past_k"][b], start)
        case.feeds["past_recent"], case.expected["present_recent"] = past, np.zeros(0, FP16)
        attention = case.nodes[0]
        attention.input.extend([""] * (18 - len(attention.input)) + ["past_recent"])
        attention.output.extend(["", "present_recent"])
        return case

    def _output(
        self, case: Case, outputs: Arrays, b: int, heads: list[Array], stored: list[Array], sink: Array
    ) -> Array:
        """Checks the sequence's exact rows too."""
        (q, k, v), (mean, scale) = heads, self._centring(case)
        end = stored[0].shape[1]
        start, rotation = end - q.shape[1], packed.rotation(self.size)
        past, present = case.feeds["past_recent"][b], outputs["present_recent"][b]
        # Keys and values as [KV heads, positions, 2, size].
        exact = np.full((self.kv_heads, end, 2, self.size), np.nan)
        at, rows = self.held(start)
        exact[:, at] = past[:, rows].reshape(self.kv_heads, len(at), 2, len(rotation)) @ rotation
        exact[:, start:] = np.stack([(k - mean) / scale, v], 2)

        at, rows = self.held(end)
        assert_same_bits(present[:, rows[at < start]], past[:, rows[at < start]], "earlier exact rows")
        fresh = present[:, rows[at >= start]].reshape(self.kv_heads, -1, 2, len(rotation))
        assert_close(fresh, exact[:, at[at >= start]] @ rotation.T, TOLERANCE[self.dtype], "the step's exact rows")

        def attend(token: int) -> Array:
            position, at = start + token, np.arange(end)[:, None]
            is_exact = (at < FIRST) | (position - at < self.recent)
            keys = np.where(is_exact, exact[:, :, 0] * scale + mean, stored[0])
            values = np.where(is_exact, exact[:, :, 1], stored[1])
            return self._attend(q[:, [token]], keys, values, np.array([position]), None, sink)

        return np.concatenate([attend(token) for token in range(end - start)])

    def run_in_place(self, case: Case, session: Session) -> Arrays:
        return Bound(session, case.feeds, STATES).run()


@dataclass
class RecentRagged(Ragged):
    """Every other sequence moves to another slot, and with `copies` each writes that many more."""

    copies: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        count, like = len(self.sequences), next(iter(self.parts.values())).feeds["past_recent"]
        free = np.random.default_rng(count).permutation(count * (2 + self.copies) + 1)
        slots = free[1:].reshape(count, -1).astype(np.int32)
        slots[::2, 0] = slots[::2, 1]
        pool = np.full((len(free), *like.shape[1:]), np.nan, FP16)
        for b, (past, new) in enumerate(self.sequences):
            if not new:
                slots[b] = -9
            elif not past:
                slots[b, 0] = -1
            else:
                pool[slots[b, 0]] = self.parts[b].feeds["past_recent"][0]
        self.slots = np.pad(slots, ((0, 0), (0, min(self.copies, 1))), constant_values=-1)
        self.case.feeds |= {"past_recent": pool, "recent_slots": self.slots}
        attention = self.case.nodes[0]
        attention.input.extend([""] * (20 - len(attention.input)) + ["past_recent", "recent_slots"])

    def run(self, session: Session) -> Arrays:
        return Bound(session, self.case.feeds, STATES).run()

    def outputs_of(self, b: int, outputs: Arrays) -> Arrays:
        return super().outputs_of(b, outputs) | {"present_recent": outputs["present_recent"][[self.slots[b, 1]]]}

    def verify(self, outputs: Arrays) -> None:
        super().verify(outputs)
        pool = outputs["present_recent"]
        changed = (bits(pool) != bits(self.case.feeds["past_recent"])).any((1, 2, 3))
        written = self.slots[list(self.parts), 1 : 2 + self.copies]
        assert set(np.flatnonzero(changed)) == set(written.flat)
        for first, *others in written:
            for other in others:
                np.testing.assert_array_equal(bits(pool[other]), bits(pool[first]))
