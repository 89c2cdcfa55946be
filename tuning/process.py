"""Runs commands that may hang or crash."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

KEPT_CHARACTERS = 2000


@dataclass(frozen=True)
class Outcome:
    status: int | None
    """None if the time ran out."""
    output: str
    errors: str

    @property
    def problem(self) -> str:
        """How the command ended and its last words, or nothing if it succeeded."""
        if self.status == 0:
            return ""
        how = "timed out" if self.status is None else f"exit status {self.status}"
        return f"{how}\n{(self.output + self.errors)[-KEPT_CHARACTERS:]}".strip()


def environment() -> dict[str, str]:
    """Ours, without what points git at a repository, as in a hook, or the library at other kernels."""
    unwanted = (
        "GIT_DIR",
        "GIT_WORK_TREE",
        "GIT_INDEX_FILE",
        "GIT_COMMON_DIR",
        "GIT_OBJECT_DIRECTORY",
        "NIBBLE_KERNEL_DIR",
    )
    return {key: value for key, value in os.environ.items() if key not in unwanted} | {"ORT_DISABLE_TELEMETRY": "1"}


def shell(script: str) -> list[str]:
    """The first command that fails ends the script, in a pipe too."""
    return ["bash", "-euo", "pipefail", "-c", script]


def run(command: Sequence[str | Path], folder: Path, variables: Mapping[str, str | Path], timeout: float) -> Outcome:
    """Ends the command's whole process group afterwards, so that no straggler disturbs the next timing."""
    env = environment() | {key: str(value) for key, value in variables.items()}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0)
        errors.seek(0)
        return Outcome(status, output.read().decode(errors="replace"), errors.read().decode(errors="replace"))
