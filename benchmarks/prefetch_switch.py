#!/usr/bin/env python3
"""Generate greedy tokens with ONNX_GENAI_ZP_SPLITK_PREFETCH on and off, and print one JSON line for each model.

Fails unless the switch chose the kernels, the tokens are identical, a graph was captured and no step fell back.

    prefetch_switch.py models/qwen3.8-27b models/qwen3.8-27b-asymmetric-bf16
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

SWITCH = "ONNX_GENAI_ZP_SPLITK_PREFETCH"


def generate(args: argparse.Namespace, model: Path, prefetch: bool) -> Any:
    variables = os.environ | {SWITCH: str(int(prefetch)), "NIBBLE_PREFETCH": ""}
    command = [args.program, "bench", model, args.case, "--tokens", str(args.tokens), "--prefills", "1", "--json"]
    result = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=False)
    if result.returncode:
        sys.exit(result.returncode)
    return json.loads(result.stdout)


def summary(report: Any) -> dict[str, Any]:
    case, stats = report["cases"][0], report["stats"]
    return {
        "tokens_per_s": round(case["decode_tokens_per_s"], 1),
        "share_of_read_speed": round(case["share_of_read_speed"], 3),
        "prefetching_launches": sum(count for name, count in stats["kernels"].items() if name.endswith("_splitk_pf")),
    } | {key: stats[key] for key in ("captures", "replays", "fallbacks")}


def compare(args: argparse.Namespace, model: Path) -> bool:
    reports = [generate(args, model, prefetch) for prefetch in (True, False)]
    (on, off), (tokens, other_tokens) = map(summary, reports), (report["cases"][0]["tokens"] for report in reports)
    passed = (
        tokens == other_tokens
        and on["prefetching_launches"] > 0 == off["prefetching_launches"]
        and all(side["captures"] > 0 == side["fallbacks"] for side in (on, off))
    )
    line = {"model": model.name, "gpu": reports[0]["stats"]["device"]["name"], "passed": passed}
    line |= {"tokens": len(tokens), "distinct_tokens": len(set(tokens)), "identical": tokens == other_tokens}
    print(json.dumps(line | {"on": on, "off": off}), flush=True)
    return bool(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--program", type=Path, default=Path(__file__).parent.parent / "target/release/nibble")
    parser.add_argument("--case", default="1x128", help="BATCHxPROMPT_LENGTH (1x128)")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    failed = [str(model) for model in args.models if not compare(args, model)]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
