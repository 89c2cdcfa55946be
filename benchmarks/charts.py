#!/usr/bin/env python3
"""Draw the charts of docs/performance.md from that page's own tables. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
NIBBLE, PEER, OTHER = "#d9480f", "#868e96", "#1c7ed6"


def table(heading: str) -> dict[str, list[str]]:
    """The columns of the first table below a heading."""
    section = (DOCS / "performance.md").read_text().split(f"## {heading}\n")[1]
    found = re.search(r"(^\|.*\n)+", section, re.MULTILINE)
    assert found, f"no table below {heading}"
    names, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in found[0].splitlines())
    return {name: [row[i] for row in rows] for i, name in enumerate(names)}


def numbers(cells: list[str]) -> list[float]:
    return [float(cell.split()[0].replace(",", "")) for cell in cells]


def decode() -> None:
    columns = table("Against the peer")
    cases = [f"{model}, {case}" for model, case in zip(columns["Model"], columns["Batch, prompt"], strict=True)]
    _, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for i, (name, color) in enumerate([("Peer, ms", PEER), ("Nibble, ms", NIBBLE), ("Limit, ms", OTHER)]):
        places = [row + 0.27 * (i - 1) for row in range(len(cases))]
        axes.barh(places, numbers(columns[name]), 0.27, color=color, label=name.split(",")[0])
    axes.set_yticks(range(len(cases)), [case.replace("`", "") for case in cases])
    axes.invert_yaxis()
    axes.set_xlabel("Milliseconds a decode step")
    axes.legend()
    plt.savefig(DOCS / "decode.svg", metadata={"Date": None})


def matmul() -> None:
    columns = table("The int4 matmul")
    _, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for name, color in [("Nibble", NIBBLE), ("cuBLAS fp16", PEER), ("torch int4", OTHER)]:
        axes.loglog(numbers(columns["Tokens"]), numbers(columns[name]), ".-", color=color, label=name)
    axes.set(xlabel="Tokens", ylabel="Microseconds a product")
    axes.legend()
    plt.savefig(DOCS / "matmul.svg", metadata={"Date": None})


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nibble"})
    decode()
    matmul()
