"""The `nibble` command. It hands the process over to the program, and tells it where this Python's packages are."""

import importlib.util
import os
import sys
from pathlib import Path

from ._library import NibbleError, built_file


def main() -> None:
    environment = dict(os.environ)
    ort = importlib.util.find_spec("onnxruntime")
    if ort and ort.origin and not environment.get("ORT_DYLIB_PATH"):
        environment["ORT_DYLIB_PATH"] = str(Path(ort.origin).parent)
    # The plugin looks for NVIDIA's wheels along PYTHONPATH.
    sites = [folder for folder in sys.path if folder and Path(folder, "nvidia").is_dir()]
    if path := os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), *sites])):
        environment["PYTHONPATH"] = path
    try:
        os.execve(built_file("nibble"), ["nibble", *sys.argv[1:]], environment)
    except (NibbleError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
