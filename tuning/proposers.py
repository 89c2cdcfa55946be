"""Proposers edit the track's file in a scratch tree."""

import itertools
import re
import shutil
from dataclasses import dataclass
from typing import Protocol

from . import TuningError
from .history import History
from .process import run, shell
from .scratch import Tree
from .track import Track

NO_MORE_IDEAS = 3


@dataclass(frozen=True)
class Proposal:
    description: str
    problem: str = ""


class Proposer(Protocol):
    def propose(self, tree: Tree, history: History) -> Proposal | None:
        """Edits the tree, or returns None if there is nothing left to try."""
        ...


def set_constant(text: str, name: str, value: int | str) -> str:
    """Sets the one `#define`, or the one name in a `constexpr` declaration, that goes by `name`."""
    word, rest = re.escape(name), r"(?:[^,;()]|\((?:[^()]|\([^()]*\))*\))+"
    pattern = rf"^ *#define +{word} +(\S.*?) *(?://.*)?$|^[^/\n]*\bconstexpr\b[^;]*?\b{word} = ({rest})[,;]"
    found = list(re.finditer(pattern, text, re.MULTILINE))
    if len(found) != 1:
        raise TuningError(
            f"the sweep needs one constexpr or #define {name} in the track's file, which has {len(found)}"
        )
    start, end = found[0].span(1 if found[0][1] else 2)
    return f"{text[:start]}{value}{text[end:]}"


@dataclass(frozen=True)
class SweepProposer:
    """Tries each combination of the track's values once."""

    track: Track
    baseline: str
    """The file as the search found it, which every kept version has beaten."""

    def propose(self, tree: Tree, history: History) -> Proposal | None:
        tried, best = {trial["proposal"] for trial in history.of_kind("trial")}, tree.text()
        for values in itertools.product(*self.track.sweep.values()):
            text, settings = best, dict(zip(self.track.sweep, values, strict=True))
            for name, value in settings.items():
                text = set_constant(text, name, value)
            description = " ".join(f"{name}={value}" for name, value in settings.items())
            if description not in tried and text not in (best, self.baseline):
                tree.file.write_bytes(text.encode())
                return Proposal(description)
        return None


@dataclass(frozen=True)
class CommandProposer:
    """Runs a shell command in the tree. The last line that it prints describes its edit."""

    track: Track
    command: str

    def propose(self, tree: Tree, history: History) -> Proposal | None:
        variables = {
            "TUNE_FILE": self.track.file,
            "TUNE_BRIEF": self.track.brief,
            "TUNE_TRIAL": str(len(history.of_kind("trial")) + 1),
            "TUNE_HISTORY": str(shutil.copyfile(history.path, tree.folder.with_name("history.jsonl"))),
        }
        outcome = run(shell(self.command), tree.folder, variables, self.track.timeout)
        if outcome.status == NO_MORE_IDEAS:
            return None
        return Proposal(outcome.output.strip().rpartition("\n")[2][:200], outcome.problem)
