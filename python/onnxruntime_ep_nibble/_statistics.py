"""The statistics that the plugin keeps for each session. docs/options.md describes the keys."""

import json
from typing import Any, TypedDict

from ._library import read_text


class Device(TypedDict):
    name: str
    arch: str
    driver: str
    ort: str
    nibble: str


class Statistics(TypedDict):
    session: int
    session_tag: str | None
    captures: int
    replays: int
    patches: int
    eager_steps: int
    fallbacks: int
    fallback_reasons: dict[str, int]
    invalidations: int
    caller_captures: int
    prepared: int
    stand_in_steps: int
    persistent_steps: int
    chain_reasons: dict[str, int]
    host_seconds: dict[str, float]
    kernels: dict[str, int]
    kernel_sources: dict[str, int]
    tuner: dict[str, Any]
    declined: dict[str, dict[str, int]]
    weight_bytes: int
    arena_bytes: int
    pinned_bytes: int
    options: dict[str, Any]
    device: Device


def all_statistics() -> list[Statistics]:
    """The statistics of every live session on Nibble, however it was opened, oldest first."""
    sessions: list[Statistics] = json.loads(read_text("nibble_stats_json"))
    return sessions
