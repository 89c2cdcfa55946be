#!/usr/bin/env python3
"""Measure what the tuner of gemm=tuned costs at start-up, and what it gains in decode, on a dense model.

Start-up is a session's creation and its first decode step, at a batch of one. Each round starts one session with flat
20 repeats, one with the budget and one from the disk cache, in an order that rotates. Each has a new cache folder, so
none finds a winner in memory. One uncounted session comes first: it compiles Nibble's kernels, loads cuBLASLt's and
fills the disk cache. The last session takes the library's first choice.

    tuner.py MODEL_DIR path/to/libnibble_ep.so
"""

import argparse
import ctypes
import json
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from time_provider import FLOATS, Step, plugin_session, slot

import torch  # isort: skip

MODES = ("flat", "budget", "disk")
LENGTH, STEPS = 128, 24


@dataclass
class Start:
    seconds: float
    decode_ms: float
    tuner: dict[str, Any]


def last_statistics(plugin: Path) -> Any:
    library, buffer = ctypes.CDLL(str(plugin.resolve())), ctypes.create_string_buffer(1 << 20)
    library.nibble_stats_json(buffer, ctypes.c_size_t(len(buffer)))
    return json.loads(buffer.value)[-1]


def start(folder: Path, plugin: Path, tuning: str, cache: Path) -> Start:
    model = json.loads((folder / "genai_config.json").read_text())["model"]
    decoder, options = model["decoder"], {"gemm": "tuned", "tuning": tuning, "cache_dir": str(cache)}
    began = time.perf_counter()
    session = plugin_session(folder / decoder["filename"], plugin, options)
    load = time.perf_counter() - began
    shape = (1, decoder["num_key_value_heads"], LENGTH, decoder["head_size"])
    pasts = [value for value in session.get_inputs() if value.name.startswith("past")]
    tensors = {slot(value.name): torch.zeros(shape, dtype=FLOATS[value.type]) for value in pasts} | {
        "input_ids": torch.tensor([[3]]),
        "attention_mask": torch.ones(1, LENGTH, dtype=torch.int64),
        "position_ids": torch.tensor([[LENGTH - 1]]),
        "logits": torch.empty(1, 1, model["vocab_size"], dtype=FLOATS[session.get_outputs()[0].type]),
    }
    step = Step(session, tensors, 0)
    first, *later = (step.seconds() for _ in range(STEPS))
    stats = last_statistics(plugin)
    assert stats["replays"] == STEPS - 1, "the steps were not replayed"
    assert step.last_logits().isfinite().all(), "logits are not finite"
    return Start(load + first, statistics.median(later[3:]) * 1e3, stats["tuner"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("plugin", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_default_device("cuda")
    starts: dict[str, list[Start]] = {mode: [] for mode in MODES}
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        first = start(args.model, args.plugin, "budget", root / "first")
        assert first.tuner["timed"], "the model has no dense matmul"
        print(f"{torch.cuda.get_device_name()}, {args.model.name}")
        print(f"the process's first start: {first.seconds:.2f} s, {first.tuner['seconds']:.2f} s of it in the tuner")
        for shape in first.tuner["shapes"]:
            print(
                "  N {n}, K {k}: {repeats} repeats, {candidates} candidates, number {winner} wins with {winner_us} us, "
                "the first takes {first_choice_us} us".format(**shape)
            )
        for number in range(args.rounds):
            for mode in MODES[number % 3 :] + MODES[: number % 3]:
                cache = root / f"{mode}{number}"
                if mode == "disk":
                    shutil.copytree(root / "first", cache)
                starts[mode].append(start(args.model, args.plugin, "flat" if mode == "flat" else "budget", cache))
                assert starts[mode][-1].tuner["from_disk" if mode == "disk" else "timed"] == first.tuner["timed"]
            print(f"round {number + 1}:", ", ".join(f"{m} {starts[m][-1].seconds:.3f} s" for m in MODES), flush=True)
        untuned = start(args.model, args.plugin, "off", root / "off")

    median = statistics.median
    print("medians   start-up s  tuner ms  saved on flat, ms  decode ms  over flat  gain on first choice")
    for mode, runs in starts.items():
        pairs = list(zip(starts["flat"], runs, strict=True))
        decode = median(run.decode_ms for run in runs)
        print(
            f"{mode:8}{median(run.seconds for run in runs):12.3f}"
            f"{median(run.tuner['seconds'] for run in runs) * 1e3:10.1f}"
            f"{median(flat.seconds - run.seconds for flat, run in pairs) * 1e3:19.1f}{decode:11.3f}"
            f"{median(run.decode_ms / flat.decode_ms for flat, run in pairs) - 1:+11.1%}"
            f"{untuned.decode_ms / decode - 1:+22.1%}"
        )
    print(f"the library's first choice decodes in {untuned.decode_ms:.3f} ms")


if __name__ == "__main__":
    main()
