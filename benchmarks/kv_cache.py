#!/usr/bin/env python3
"""Compare a decoder with its conversions to a packed cache: the GPU memory that the cache holds, decode and prefill.

Memory is what the driver loses when ONNX Runtime allocates one sequence's cache through the plugin. Times are taken as
in time_provider.py, with the models in turn. Prints one JSON line per figure; a gain above 1 favours the conversion.

    nibble convert models/qwen3-8b models/qwen3-8b-turbo3 --kv turbo3
    kv_cache.py path/to/plugin.so models/qwen3-8b models/qwen3-8b-turbo3
"""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from time_provider import ONNX_TYPES, measure, pasts, plugin_session

import onnxruntime as ort  # isort: skip
import torch  # isort: skip

NEW_TOKENS = 64
LONG = 8192
"""A case with more tokens than this is run once, since its prefill takes seconds."""


def held_mib(tensors: list[tuple[str, list[int], torch.dtype]]) -> float:
    free = torch.cuda.mem_get_info()[0]
    values = [ort.OrtValue.ortvalue_from_shape_and_type(shape, ONNX_TYPES[t], "cuda", 0) for _, shape, t in tensors]
    held = free - torch.cuda.mem_get_info()[0]
    assert held >= sum(value.tensor_size_in_bytes() for value in values), "the pool had memory to spare"
    return float(held / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plugin", type=Path)
    parser.add_argument("models", type=Path, nargs="+", help="the original, then its conversions")
    parser.add_argument("--decode", nargs="*", default=["1x128", "1x32768", "16x4096"], metavar="BATCHxLENGTH")
    parser.add_argument("--prefill", nargs="*", default=["1x2048"], metavar="BATCHxLENGTH")
    parser.add_argument("--memory", type=int, default=32768, metavar="TOKENS")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_default_device("cuda")
    config = json.loads((args.models[0] / "genai_config.json").read_text())["model"]
    sessions = [plugin_session(model / config["decoder"]["filename"], args.plugin, {}) for model in args.models]

    def report(figure: str, case: str, values: list[float]) -> None:
        for model, value in zip(args.models, values, strict=True):
            line = {"case": case, "model": model.name, figure: value, "gain": round(values[0] / value, 3)}
            print(json.dumps(line), flush=True)

    def compare(figure: str, case: str, run: Callable[[ort.InferenceSession], dict[str, Any]]) -> None:
        batch, length = map(int, case.split("x"))
        times: list[list[float]] = [[] for _ in sessions]
        for round_ in range(1 if batch * length > LONG else args.rounds):
            for turn in range(len(sessions)):
                index = (turn + round_) % len(sessions)
                times[index].append(run(sessions[index])[figure])
        report(figure, case, [statistics.median(each) for each in times])
        torch.cuda.empty_cache()

    print(json.dumps({"gpu": torch.cuda.get_device_name()}), flush=True)
    for case in args.decode:
        compare(
            "decode_ms", case, partial(measure, model=config, case=case, new_tokens=NEW_TOKENS, graph_id=1, prefills=1)
        )
    for case in args.prefill:
        compare("prefill_ms", case, partial(measure, model=config, case=case, new_tokens=9, graph_id=1))
    caches = [list(pasts(session, config["decoder"], 1, args.memory)) for session in sessions]
    sessions.clear()  # their idle memory would hide some of the cache's
    report("cache_mib", f"1x{args.memory}", [held_mib(cache) for cache in caches])


if __name__ == "__main__":
    main()
