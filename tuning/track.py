"""A track: the file to tune, what to time, and the gate that a change must pass."""

import math
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from . import TuningError

REQUIRED = ("file", "model", "cases", "gate")
PHASES = ("decode", "prefill")
Sweep = dict[str, list[int | str]]


@dataclass(frozen=True)
class Track:
    file: str
    model: str
    cases: list[str]
    gate: str
    phase: str = "decode"
    options: list[str] = field(default_factory=list)
    brief: str = ""
    sweep: Sweep = field(default_factory=dict)
    pairs: int = 20
    tokens: int = 32
    margin: float = 0.01
    timeout: float = 300

    def question(self) -> dict[str, Any]:
        """The settings that a verdict depends on, and that therefore cannot change within one history."""
        return {key: getattr(self, key) for key in ("file", "model", "cases", "gate", "phase", "options", "margin")}


def _is_text(value: Any, pattern: str = r"\s*\S.*") -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value, re.DOTALL) is not None


def _is_list(value: Any, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(is_item, value))


def _is_kernel(value: Any) -> bool:
    return _is_text(value, r"kernels/.*\.cuh?") and ".." not in PurePosixPath(value).parts


def _is_sweep(value: Any) -> bool:
    def is_choices(choices: Any) -> bool:
        return _is_list(choices, lambda choice: type(choice) is int or _is_text(choice)) and bool(choices)

    return isinstance(value, dict) and all(map(is_choices, value.values()))


RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "file": (_is_kernel, 'a kernel source, such as "kernels/linear/gemv.cu"'),
    "model": (_is_text, "the path of a model folder"),
    "cases": (lambda v: _is_list(v, lambda case: _is_text(case, r"\d+\D\d+")) and bool(v), 'a list such as ["1x128"]'),
    "gate": (_is_text, "a shell command"),
    "phase": (PHASES.__contains__, '"decode" or "prefill"'),
    "options": (lambda v: _is_list(v, lambda option: _is_text(option, r"\w+=.*")), 'a list such as ["arch=sm_80"]'),
    "brief": (lambda v: isinstance(v, str), "a string"),
    "sweep": (_is_sweep, "a table with a list of whole numbers or strings for each constant"),
    "pairs": (lambda v: type(v) is int and v >= 6 and v % 2 == 0, "an even number from 6 up"),
    "tokens": (lambda v: type(v) is int and v > 0, "a whole number from 1 up"),
    "margin": (lambda v: type(v) in (int, float) and 0 <= v < 1, "a fraction, such as 0.01 for 1%"),
    "timeout": (lambda v: type(v) in (int, float) and 0 < v < math.inf, "a number of seconds"),
}


def read_track(path: Path) -> Track:
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as problem:
        raise TuningError(f"{path} is not TOML in UTF-8: {problem}") from None
    for key, value in entries.items():
        if key not in RULES:
            raise TuningError(f"{path} has the unknown key {key!r}; the keys are {', '.join(RULES)}")
        is_valid, expected = RULES[key]
        if not is_valid(value):
            raise TuningError(f"{path}: {key} is {value!r}; it must be {expected}")
    for key in REQUIRED:
        if key not in entries:
            raise TuningError(f"{path} lacks {key}, {RULES[key][1]}; it must stand above [sweep]")
    entries["file"] = str(PurePosixPath(entries["file"]))
    return Track(**entries)
