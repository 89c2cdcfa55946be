#!/usr/bin/env python3
"""Fail if a compiled kernel overwrites a register that a running wgmma still reads.

A wgmma reads its A fragment from registers after it has been issued. The assembler does not guard them, and a source
that looks right can compile to a race that shows only now and then on a GPU. This follows every path through the
machine code, keeping track of the fragments that no wait has released.

    check_wgmma.py path/to/nvdisasm CUBIN_OR_FOLDER...
"""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

Registers = frozenset[int]
MOST_GROUPS = 4  # older ones are merged, which keeps the search finite


@dataclass(frozen=True)
class Instruction:
    conditional: bool
    text: str

    @property
    def opcode(self) -> str:
        return self.text.split()[0]

    def written(self) -> Registers:
        target = re.match(r"\S+ (?:P\w+, )?R(\d+)", self.text)
        if not target or self.opcode.startswith(("ST", "BAR", "NANOSLEEP", "WARPSYNC")):
            return frozenset()
        width = 4 if ".128" in self.opcode else 2 if re.search(r"\.64|WIDE|^CS2R$", self.opcode) else 1
        return frozenset(range(int(target[1]), int(target[1]) + width))

    def fragment(self) -> Registers:
        source = re.match(r"\S+ R\d+, R(\d+)", self.text)
        return frozenset(range(int(source[1]), int(source[1]) + 4)) if source else frozenset()


def parse(listing: str) -> tuple[list[Instruction], dict[str, int]]:
    code: list[Instruction] = []
    labels = {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(code)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(@!?U?P\d+\s+)?(.*?)\s*;", line):
            code.append(Instruction(bool(found[1]), found[2]))
    return code, labels


def hazards(listing: str) -> list[str]:
    """The instructions that write a fragment in use."""
    code, labels = parse(listing)
    found, seen = set(), set()
    # Each state is a position, the committed groups with the oldest first, and the group that is still open.
    states: list[tuple[int, tuple[Registers, ...], Registers]] = [(0, (), frozenset())]
    while states:
        at, groups, current = state = states.pop()
        if state in seen or at >= len(code):
            continue
        seen.add(state)
        instruction = code[at]
        if instruction.opcode.startswith(("HGMMA", "IGMMA")):
            current |= instruction.fragment()
            if "gsb0" in instruction.text:
                groups, current = (*groups, current), frozenset()
            if len(groups) > MOST_GROUPS:
                groups = (groups[0] | groups[1], *groups[2:])
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[max(len(groups) - int(instruction.text.split()[-1], 16), 0) :]
        elif instruction.written() & current.union(*groups):
            found.add(instruction.text)
        if instruction.opcode.startswith("BRA"):
            states += [(labels[label], groups, current) for label in re.findall(r"\.L_x_\d+", instruction.text)]
        if instruction.conditional or "," in instruction.text or not instruction.opcode.startswith(("BRA", "EXIT")):
            states.append((at + 1, groups, current))
    return sorted(found)


def main() -> int:
    disassembler, *places = map(Path, sys.argv[1:])
    cubins = [path for place in places for path in (sorted(place.glob("*.cubin")) if place.is_dir() else [place])]
    listings = {path: subprocess.check_output([disassembler, "-c", path], text=True) for path in cubins}
    results = {path: hazards(listing) for path, listing in listings.items() if "GMMA" in listing}
    for path, found in results.items():
        if found:
            print(f"{path.name}: these overwrite a fragment in use: {'; '.join(found)}")
    print(f"{len(results)} kernels with wgmma checked")
    return int(not results or any(results.values()))


if __name__ == "__main__":
    sys.exit(main())
