"""Stands in for `nibble ab`, so that no test of the tuning loop is timed. A kernel's text says how it behaves."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path


def cost(side: str, phase: str) -> float:
    """`kDecode` and `kPrefill` are the times, and `kLuck` comes off them on side B only."""
    folder = next(word for word in sys.argv if word.startswith(f"--option-{side}=")).split("=", 2)[2]
    text = (Path(folder) / "timed.cu").read_text()
    if "#error" in text:
        sys.exit("error: it does not compile")
    if "crash" in text:
        os.kill(os.getpid(), signal.SIGKILL)
    if "hang" in text:
        time.sleep(60)
    values = {name: float(value) for name, value in re.findall(r"k(\w+) = (\d+)", text)}
    return values[phase.title()] - (values["Luck"] if side == "b" else 0)


def compare(phase: str) -> dict[str, object]:
    a, b, spread = cost("a", phase), cost("b", phase), 1 + float(os.environ.get("SPREAD", "0.002"))
    return {"a_ms": a, "b_ms": b, "speedup": {"median": a / b, "low": a / b / spread, "high": a / b * spread}}


if __name__ == "__main__":
    case = {"case": sys.argv[3], "logits_identical": True, "decode": compare("decode"), "prefill": compare("prefill")}
    stats = {"device": {"name": "a script"}, "options": {"edited_kernels": []}}
    print(json.dumps({"a": {"stats": stats}, "cases": [case]}))
