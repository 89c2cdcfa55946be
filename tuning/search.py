"""The loop: propose, judge, record."""

import hashlib
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from . import TuningError
from .history import History, Record
from .judge import Judge
from .proposers import Proposal, Proposer
from .scratch import Tree, git
from .track import Track

MOST_IDLE_TRIALS = 5


@dataclass(frozen=True)
class Places:
    checkout: Path
    out: Path
    scratch: Path
    program: Path
    plugin: Path
    model: Path


class Search:
    def __init__(self, track: Track, places: Places, history: History) -> None:
        self.track, self.places, self.history = track, places, history
        self.commit, kernels = git(places.checkout, "rev-parse", "HEAD", "HEAD:kernels").split()
        self.identity = {"kernels": kernels, "question": track.question()}
        for start in history.of_kind("start"):
            changed = [key for key, value in track.question().items() if start["question"].get(key) != value]
            if what := "other kernels" if start["kernels"] != kernels else changed and f"another {changed[0]}":
                raise TuningError(f"{history.path} is the history of {what}; remove it, or choose another --out")
        if git(places.checkout, "status", "--porcelain", "--", "kernels"):
            print("the search starts from the last commit, without the uncommitted edits in kernels/", file=sys.stderr)
        self.baseline = self._tree("baseline")
        self.judge = Judge(track, places.program, places.plugin, places.model, places.out / "cache", self.baseline)

    def _tree(self, name: str, text: str | None = None) -> Tree:
        return Tree(self.places.scratch / name, self.places.checkout, self.commit, self.track.file, text)

    def kept(self) -> list[Record]:
        return [trial for trial in self.history.of_kind("trial") if trial["verdict"] == "kept"]

    def _best(self, name: str) -> Tree:
        return self._tree(name, next((trial["source"] for trial in reversed(self.kept())), None))

    def run(self, proposer: Proposer, limit: int | None) -> None:
        """Goes on until the history holds `limit` trials or the proposer is done."""
        self._save_patch()
        calibrated, idle = False, 0
        while len(self.history.of_kind("trial")) < (limit or sys.maxsize):
            tree = self._best("proposal")
            proposal = proposer.propose(tree, self.history)
            if proposal is None:
                return
            if not calibrated:
                self._calibrate()
                calibrated = True
            trial = self._record(proposal, tree)
            if trial["verdict"] == "kept":
                self._save_patch()
            idle = 0 if "digest" in trial else idle + 1
            if idle == MOST_IDLE_TRIALS:
                raise TuningError(f"the proposer gave nothing to measure {idle} times running: {trial['reason']}")

    def _calibrate(self) -> None:
        record = self.judge.measure_noise()
        if all(start.get("device") != record["device"] for start in self.history.of_kind("start")):
            broken = '#error "a test of the track itself"\n' + self.baseline.text()
            self.judge.check_track(self._tree("candidate", broken))
        if edited := record["edited_kernels"]:
            print(
                f"the library was built from other kernels ({', '.join(edited)}); rebuild it if their "
                "parameters have changed",
                file=sys.stderr,
            )
        self.history.append("start", {"commit": self.commit} | self.identity | record)
        needed = (f"{case} {self.judge.needed(case, self.track.phase):.3f}" for case in record["timings"])
        print(f"on {record['device']['name']}, a speed-up must exceed: {', '.join(needed)}", flush=True)

    def _record(self, proposal: Proposal, tree: Tree) -> Record:
        started, number = time.monotonic(), len(self.history.of_kind("trial")) + 1
        trial: Record = {"trial": number, "proposal": proposal.description} | self._try(proposal, tree)
        self.history.append("trial", trial | {"seconds": round(time.monotonic() - started, 1)})
        ratios = ((case, timing[self.track.phase]) for case, timing in trial.get("timings", {}).items())
        notes = [f"{case} {ratio['median']:.3f} ({ratio['low']:.3f} to {ratio['high']:.3f})" for case, ratio in ratios]
        notes += trial["reason"].splitlines()[:1]
        print(f"{number:>3}  {trial['verdict']:<10}  {proposal.description}: {'; '.join(notes)}", flush=True)
        return trial

    def _try(self, proposal: Proposal, tree: Tree) -> Record:
        if proposal.problem:
            return {"verdict": "failed", "reason": f"the proposer: {proposal.problem}"}
        try:
            others, text, patch = tree.other_edits(), tree.text(), tree.patch()
        except (TuningError, OSError, UnicodeError) as problem:
            return {"verdict": "rejected", "reason": f"the edit cannot be read: {problem}"}
        if others:
            return {"verdict": "rejected", "reason": f"it edits other files: {', '.join(others)}", "patch": patch}
        best, digest = self._best("best"), hashlib.sha256(text.encode()).hexdigest()
        if text == best.text():
            return {"verdict": "rejected", "reason": "it changes nothing"}
        for earlier in self.history.of_kind("trial"):
            if earlier.get("digest") == digest:
                return {"verdict": "rejected", "reason": f"it repeats trial {earlier['trial']}", "patch": patch}
        # Only the text leaves the proposer's tree, so nothing else in it can reach the gate.
        verdict = self.judge.judge(best, self._tree("candidate", text))
        return verdict | {"digest": digest, "patch": patch} | ({"source": text} if verdict["verdict"] == "kept" else {})

    def _save_patch(self) -> None:
        if self.kept():
            (self.places.out / "best.patch").write_bytes(self._best("best").patch(self.commit).encode())
        else:
            (self.places.out / "best.patch").unlink(missing_ok=True)
