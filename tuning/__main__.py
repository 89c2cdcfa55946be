"""Searches for a faster version of one kernel file, in scratch clones of the checkout's last commit."""

import argparse
import dataclasses
import signal
import sys
import tempfile
from pathlib import Path

from . import TuningError
from .history import History
from .proposers import CommandProposer, SweepProposer
from .scratch import git
from .search import Places, Search
from .track import read_track

COMMAND_TRIALS = 20
FAILED, INTERRUPTED = 2, 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tuning", description=__doc__)
    parser.add_argument("track", type=Path, help="a TOML file, such as those in tuning/tracks")
    parser.add_argument("--proposer", metavar="COMMAND", help="a shell command that makes one edit (the track's sweep)")
    trials = f"stop when the history holds this many (the whole sweep, or {COMMAND_TRIALS} more for a command)"
    parser.add_argument("--trials", type=int, metavar="N", help=trials)
    parser.add_argument("--out", type=Path, help="the folder for the history and the patch (target/tuning/TRACK)")
    parser.add_argument("--model", type=Path, help="in place of the track's")
    parser.add_argument("--program", type=Path, help="the nibble program (target/release/nibble)")
    parser.add_argument("--plugin", type=Path, help="the library (libnibble_ep.so beside the program)")
    return parser


def _existing(path: Path, cure: str) -> Path:
    if not path.exists():
        raise TuningError(f"{path} is missing; {cure}")
    return path.absolute()


def _search(args: argparse.Namespace, scratch: Path) -> None:
    track = read_track(args.track)
    if args.trials is not None and args.trials < 1:
        raise TuningError("--trials must be at least 1")
    if not args.proposer and not track.sweep:
        raise TuningError(f"{args.track} has no [sweep]; add one, or give --proposer")
    if args.model:
        track = dataclasses.replace(track, model=str(args.model.resolve()))
    checkout = Path(git(Path(), "rev-parse", "--show-toplevel").rstrip("\n"))
    program = _existing(args.program or checkout / "target/release/nibble", "run cargo build --release")
    plugin = _existing(args.plugin or program.with_name("libnibble_ep.so"), "run cargo build --release")
    model = _existing(checkout / track.model, "write it as docs/models.md says, or give --model")
    out = (args.out or checkout / "target/tuning" / args.track.stem).absolute()
    out.mkdir(parents=True, exist_ok=True)

    with (out / "history.jsonl").open("a+b") as file:
        history = History(file)
        search = Search(track, Places(checkout, out, scratch, program, plugin, model), history)
        if args.proposer:
            limit = args.trials or len(history.of_kind("trial")) + COMMAND_TRIALS
            search.run(CommandProposer(track, args.proposer), limit)
        else:
            search.run(SweepProposer(track, search.baseline.text()), args.trials)
    print(f"{len(search.kept())} of {len(history.of_kind('trial'))} trials kept; see {history.path}")
    if search.kept():
        print(f"to take the best: git apply {out / 'best.patch'}")


def main() -> None:
    args = _parser().parse_args()
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="nibble-tuning-") as scratch:
            _search(args, Path(scratch))
    except (TuningError, OSError) as problem:
        print(f"error: {problem}", file=sys.stderr)
        sys.exit(FAILED)
    except KeyboardInterrupt:
        print("interrupted; the same command resumes", file=sys.stderr)
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    main()
