#!/usr/bin/env python3
"""Time greedy decoding through onnxruntime-genai's Generator on Nibble, beside `nibble bench` on the same model.

A time is the median wall time of one turn of the usual loop, which ends with the token on the host. Prints one JSON
line per case; a case is BATCHxPROMPT_LENGTH.

    genai_decode.py MODEL_DIR target/release/nibble 1x128
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime_genai as og

from onnxruntime_ep_nibble import all_statistics, get_library_path
from onnxruntime_ep_nibble.genai import open_model

WARM_UP = 8


def seconds_per_step(model: og.Model, vocabulary: int, batch: int, prompt: int, tokens: int) -> float:
    params = og.GeneratorParams(model)
    length = prompt + tokens
    params.set_search_options(batch_size=batch, min_length=length, max_length=length, do_sample=False)
    generator = og.Generator(model, params)
    generator.append_tokens(np.random.default_rng(0).integers(3, vocabulary, (batch, prompt), np.int32))
    ends = []
    while not generator.is_done():
        generator.generate_next_token()
        generator.get_next_tokens()
        ends.append(time.perf_counter())
    assert len(ends) == tokens, f"it stopped after {len(ends)} tokens"
    return float(np.median(np.diff(ends[WARM_UP:])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("program", help="the nibble program")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    bench = [args.program, "bench", args.model, *args.cases, "--tokens", str(args.tokens), "--json"]
    report = json.loads(subprocess.check_output([*bench, "--plugin", get_library_path()]))
    vocabulary = json.loads((args.model / "genai_config.json").read_text())["model"]["vocab_size"]
    model = open_model(args.model)
    for case, own in zip(args.cases, report["cases"], strict=True):
        batch, prompt = map(int, case.split("x"))
        step_ms = 1e3 * seconds_per_step(model, vocabulary, batch, prompt, args.tokens)
        stats = max(all_statistics(), key=lambda session: session["weight_bytes"])
        line = {
            "case": case, "device": stats["device"]["name"], "genai": og.__version__, "genai_device": model.device_type,
            "genai_ms": round(step_ms, 3), "genai_tok_s": round(1e3 * batch / step_ms, 1),
            "bench_ms": round(own["decode_ms"], 3), "share_of_bench": round(own["decode_ms"] / step_ms, 3),
            "replays": stats["replays"], "fallbacks": stats["fallbacks"],
        }  # fmt: skip
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
