"""The record of a search, a JSON object a line. It is all that a search needs to resume."""

import fcntl
import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from . import TuningError

Record = dict[str, Any]
REQUIRED = {"start": {"kernels", "question"}, "trial": {"proposal", "verdict"}}


class History:
    """`file` is open for appending and reading. It stays locked until it is closed."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.path = file, Path(file.name)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TuningError(f"another search is writing {self.path}") from None
        file.seek(0)
        whole, newline, tail = file.read().rpartition(b"\n")
        self.records = [self._parse(n, line) for n, line in enumerate(whole.split(b"\n"), 1) if line.strip()]
        if not tail:
            return
        try:
            self.records.append(self._parse(0, tail))
            file.write(b"\n")
        except TuningError:
            print(f"the last line of {self.path} was cut short, and is dropped", file=sys.stderr)
            file.truncate(len(whole + newline))
        file.flush()

    def _parse(self, number: int, line: bytes) -> Record:
        try:
            record: Record = json.loads(line)
            if REQUIRED[record["kind"]] <= record.keys():
                return record
        except (ValueError, KeyError, TypeError):
            pass
        raise TuningError(f"line {number} of {self.path} is damaged; remove that line, or start afresh with --out")

    def of_kind(self, kind: str) -> list[Record]:
        return [record for record in self.records if record["kind"] == kind]

    def append(self, kind: str, entries: Record) -> None:
        record = {"kind": kind, "time": datetime.now(UTC).isoformat(timespec="seconds")} | entries
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())
        self.records.append(record)
