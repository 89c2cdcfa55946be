#!/usr/bin/env python3
"""Time loading a decoder and getting its first token from a prompt of 128, in a process that has not used CUDA yet.

The times include the CUDA context. Give an empty folder as NIBBLE_CACHE_DIR to include compilation, and run again for
the time with kernels cached.

    load_time.py MODEL_DIR path/to/plugin.so
"""

import argparse
import json
import os
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="a decoder in fp16")
    parser.add_argument("plugin", type=Path)
    args = parser.parse_args()
    decoder = json.loads((args.model / "genai_config.json").read_text())["model"]["decoder"]
    ids = np.arange(3, 131)[None]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float16)

    start = time.perf_counter()
    ort.register_execution_provider_library("plugin", str(args.plugin.resolve()))
    options = ort.SessionOptions()
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name.startswith("Nibble")][:1], {})
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ort.InferenceSession(args.model / decoder["filename"], options, enable_fallback=False)
    loaded = time.perf_counter()
    feeds = {value.name: empty for value in session.get_inputs()} | {"input_ids": ids, "attention_mask": ids * 0 + 1}
    token = int(session.run(["logits"], feeds)[0][0, -1].argmax())
    times = {"load_s": loaded - start, "load_and_first_token_s": time.perf_counter() - start}
    print(json.dumps({name: round(seconds, 2) for name, seconds in times.items()} | {"token": token}))


if __name__ == "__main__":
    main()
