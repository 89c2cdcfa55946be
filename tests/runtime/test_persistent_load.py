"""On a GPU, the one-kernel step keeps the chain's bits through many steps, and beside other work."""

import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from nibble_models.shapes import SHAPES
from support.generation import Generation, Style, tokens

pytestmark = pytest.mark.gpu

DENSE = replace(SHAPES["qwen3-8b"], layers=4, vocab=4096, context=1024)
HYBRID = replace(SHAPES["qwen3.5-4b"], layers=4, vocab=4096, context=1024)
EXPERTS = {
    name: replace(SHAPES[name], layers=layers, vocab=4096, context=1024, experts=(16, SHAPES[name].experts[1]))
    for name, layers in {"qwen3-30b-a3b": 4, "gpt-oss-20b": 2, "qwen3.5-35b-a3b": 4}.items()
}
# One block takes the keys at first, and several later.
CAPACITY = 700
PRODUCTS = """
import select, sys, torch
a = torch.randn(4096, 4096, device="cuda", dtype=torch.half)
print(flush=True)
for _ in range(100_000):
    (a @ a).sum().item()
    if select.select([sys.stdin], [], [], 0)[0]:
        break
"""


def check(nibble, folder, batch, steps, count=1):
    sessions = [nibble.open(folder), nibble.open(folder, persistent=0)]
    generations = [Generation(session, folder, Style.FIXED, batch, CAPACITY) for session in sessions]
    for step, ids in enumerate(np.split(tokens(batch, steps * count), steps, axis=1)):
        length = step % (CAPACITY // count - 1) * count + count + count * (step >= CAPACITY // count - 1)
        got, want = (generation.step(ids, [length] * batch) for generation in generations)
        assert got.tobytes() == want.tobytes(), f"step {step}"
    assert np.isfinite(got).all()
    assert [session.stats["persistent_steps"] for session in sessions] == [steps, 0]


@contextmanager
def repeating(work):
    stop, rounds = threading.Event(), []

    def repeat():
        while not stop.is_set():
            rounds.append(work())

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert len(rounds) > 10


@pytest.mark.parametrize("batch", [1, 4, 8])
def test_20_000_steps(nibble, seeded, batch):
    check(nibble, seeded(DENSE), batch, 20_000)


@pytest.mark.parametrize(("shape", "batch", "count"), [(DENSE, 1, 4), (DENSE, 1, 8), (HYBRID, 1, 1), (HYBRID, 4, 1)])
def test_drafts_and_hybrids(nibble, seeded, shape, batch, count):
    check(nibble, seeded(shape), batch, 2_000, count)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, {}) for name in EXPERTS),
        ("gpt-oss-20b", {"experts": "mxfp4"}),
        ("gpt-oss-20b", {"experts": "mxfp4", "dense_router": True, "bf16": True}),
        ("qwen3.5-35b-a3b", {"dense_router": True}),
    ],
    ids=str,
)
def test_20_000_steps_with_experts(nibble, seeded, name, form):
    check(nibble, seeded(EXPERTS[name], **form), 1, 20_000)


def test_beside_products_on_another_stream(nibble, seeded):
    torch = pytest.importorskip("torch")
    stream, a = torch.cuda.Stream(), torch.randn(4096, 4096, device="cuda", dtype=torch.half)

    def multiply():
        with torch.cuda.stream(stream):
            return sum((a @ a).sum() for _ in range(4)).item()

    with repeating(multiply):
        check(nibble, seeded(DENSE), 4, 500)


def test_beside_another_session(nibble, seeded):
    other = Generation(nibble.open(seeded(DENSE)), seeded(DENSE), Style.FIXED)
    with repeating(lambda: other.step(tokens(1, 1), [1]).shape):
        check(nibble, seeded(DENSE), 8, 500)


def test_beside_another_process(nibble, seeded):
    pytest.importorskip("torch")
    with subprocess.Popen([sys.executable, "-c", PRODUCTS], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        check(nibble, seeded(DENSE), 1, 200)
        assert other.poll() is None
