"""Decides whether a version of the kernels is right, and faster than another by more than the noise."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from . import TuningError
from .history import Record
from .process import environment, run, shell
from .scratch import Tree
from .track import PHASES, Track

Timings = dict[str, Record]
"""By case: `logits_identical`, and for each phase both times and the speed-up's `median`, `low` and `high`."""


class TrialError(Exception):
    """A version that does not compile, crashes or hangs."""


@dataclass
class Judge:
    track: Track
    program: Path
    plugin: Path
    model: Path
    cache: Path
    baseline: Tree
    """The kernels that the search began with. Gates compare with these, so errors cannot add up over trials."""
    _noise: dict[tuple[str, str], float] = field(default_factory=dict)

    def measure_noise(self) -> Record:
        """Times the baseline against itself."""
        try:
            report = self._ab(self.baseline, self.baseline)
        except TrialError as error:
            raise TuningError(f"the cases do not run on the unchanged kernels: {error}") from None
        stats, timings = report["a"]["stats"], _timings(report)
        for case, timing in timings.items():
            self._noise |= {(case, name): max(timing[name]["high"], 1 / timing[name]["low"]) - 1 for name in PHASES}
        return {"device": stats["device"], "edited_kernels": stats["options"]["edited_kernels"], "timings": timings}

    def check_track(self, broken: Tree) -> None:
        """Proves that the gate can pass and fail, and that the cases use the file, which in `broken` cannot compile."""
        file = self.track.file
        if problem := self.gate(self.baseline):
            raise TuningError(f"the unchanged kernels fail the gate: {problem}")
        if not self.gate(broken):
            raise TuningError(f"the gate passes when {file} does not compile, so it does not test that file")
        try:
            self._ab(broken, broken)
        except TrialError:
            return
        raise TuningError(f"the cases run when {file} does not compile, so they do not time that file on this device")

    def needed(self, case: str, phase: str) -> float:
        """The least ratio of times that counts as a difference."""
        return 1 + max(self.track.margin, self._noise[case, phase])

    def judge(self, best: Tree, candidate: Tree) -> Record:
        """The verdict, with its reason and the measurements."""
        record: Record = {}
        try:
            timings = record["timings"] = _timings(self._ab(best, candidate))
            shortfall = self._shortfall(timings)
            same_bits = all(timing["logits_identical"] for timing in timings.values())
            # A loser with the same logits needs no gate. One with others gets it, which tells the proposer more.
            if not (shortfall and same_bits) and (problem := self.gate(candidate)):
                return record | {"verdict": "wrong", "reason": problem}
            if shortfall:
                return record | {"verdict": "not faster", "reason": shortfall}
            # One trial in many wins by luck, and a side may gain from where its weights lie.
            record["confirmation"] = _timings(self._ab(candidate, best), swapped=True)
            if shortfall := self._shortfall(record["confirmation"]):
                return record | {"verdict": "not faster", "reason": f"with the sides swapped, {shortfall}"}
        except TrialError as error:
            return record | {"verdict": "failed", "reason": str(error)}
        return record | {"verdict": "kept", "reason": ""}

    def _shortfall(self, timings: Timings) -> str:
        """Why these timings are no win, or nothing if they are one."""
        for case, timing in timings.items():
            for phase in PHASES:
                if timing[phase]["high"] * self.needed(case, phase) < 1:
                    return f"{phase} of {case} is slower"
        phase = self.track.phase
        won = any(timing[phase]["low"] > self.needed(case, phase) for case, timing in timings.items())
        return "" if won else "no gain beyond the noise"

    def gate(self, tree: Tree) -> str:
        """Why the tree's kernels fail, or nothing if they pass."""
        variables = {
            "NIBBLE_KERNEL_DIR": tree.kernels,
            "TUNE_BASELINE": self.baseline.kernels,
            "TUNE_MODEL": self.model,
            "TUNE_PLUGIN": self.plugin,
            "TUNE_PROGRAM": self.program,
        }
        return run(shell(self.track.gate), tree.folder, variables | self._variables(), self.track.timeout).problem

    def _variables(self) -> dict[str, str]:
        """The track's options go by variable, so that they reach every session of a gate too."""
        options = (option.split("=", 1) for option in self.track.options)
        cache = Path(environment().get("NIBBLE_CACHE_DIR") or self.cache).absolute()
        return {"NIBBLE_CACHE_DIR": str(cache)} | {f"NIBBLE_{key.upper()}": value for key, value in options}

    def _ab(self, a: Tree, b: Tree) -> Record:
        track = self.track
        command: list[str | Path] = [self.program, "ab", self.model, *track.cases, "--plugin", self.plugin, "--json"]
        command += [f"--pairs={track.pairs}", f"--tokens={track.tokens}", *(f"--option={o}" for o in track.options)]
        command += [f"--option-a=kernel_dir={a.kernels}", f"--option-b=kernel_dir={b.kernels}"]
        outcome = run(command, a.folder, self._variables(), track.timeout)
        if outcome.problem:
            raise TrialError(outcome.problem)
        # A kernel's own printf comes before the report.
        report: Record = json.loads(outcome.output.splitlines()[-1])
        return report


def _timings(report: Record, swapped: bool = False) -> Timings:
    def phase(times: Record) -> Record:
        ratio = times["speedup"]
        if swapped:
            ratio = {"median": 1 / ratio["median"], "low": 1 / ratio["high"], "high": 1 / ratio["low"]}
        best, candidate = ("b_ms", "a_ms") if swapped else ("a_ms", "b_ms")
        return {"best_ms": times[best], "candidate_ms": times[candidate], **ratio}

    return {
        case["case"]: {"logits_identical": case["logits_identical"]} | {name: phase(case[name]) for name in PHASES}
        for case in report["cases"]
    }
