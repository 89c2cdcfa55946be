"""Whole models with experts: the builder's graphs and our own, their bits under the options, and their launches."""

from dataclasses import replace

import pytest

from nibble_models import exports
from nibble_models.shapes import SHAPES
from support.compare import assert_same_bits
from support.generation import Generation, Style, decode, tokens
from support.marks import slow
from support.models import has_experts
from support.routed_twin import check_model

TINY = {name: replace(SHAPES[name], context=1024) for name in ("tiny-moe", "tiny-gpt-oss", "tiny-hybrid-moe")}
EACH_TINY = ["tiny-moe", slow("tiny-gpt-oss"), slow("tiny-hybrid-moe")]


def check(provider, folder):
    session = check_model(provider, folder, tokens(1, 74), decode(70, 4))
    assert (session.stats["declined"], session.stats["fallbacks"]) == ({}, 0)
    assert session.stats["replays"] > 0
    return {name.partition("experts_")[2] for name in session.kernels()}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in exports.names() if has_experts(name) and "paged" not in name])
def test_export(nibble, export, name):
    assert check(nibble, export(name)) >= ({"general"} if name.endswith("cpu") else {"up_pf", "down_pf", "combine"})


@pytest.mark.parametrize("name", EACH_TINY)
def test_seeded_model(each_arch, seeded, name):
    assert check(each_arch, seeded(TINY[name])) >= {"up_pf", "down_pf", "combine"}


@pytest.mark.parametrize(("batch", "prompt"), [(1, 70), slow(8, 9)])
@pytest.mark.parametrize("name", EACH_TINY)
def test_options_change_no_bits(each_arch, seeded, name, batch, prompt):
    def run(**options):
        session = each_arch.open(seeded(TINY[name]), **options)
        generation = Generation(session, seeded(TINY[name]), Style.FIXED, batch, capacity=prompt + 8)
        return session, generation.feed(tokens(batch, prompt + 4), decode(prompt, 4))

    (default, want), sessions = run(), {}
    for option in ("prefetch", "fusion", "graphs"):
        sessions[option], got = run(**{option: 0})
        assert_same_bits(got, want, f"logits with {option}=0")
    assert not any(kernel.endswith("_pf") for kernel in sessions["prefetch"].kernels())
    assert sessions["fusion"].launches() > default.launches()
    assert sessions["graphs"].stats["replays"] == 0 < default.stats["replays"]


@pytest.mark.parametrize("name", EACH_TINY)
def test_a_layer_takes_six_launches_of_the_chain(each_arch, seeded, name):
    """Three for attention, and the router, the up and the down projection. A shared expert costs none."""

    def launches(layers):
        folder = seeded(replace(TINY[name], layers=layers))
        session = each_arch.open(folder, persistent=0)
        generation = Generation(session, folder, Style.FIXED)
        generation.step(tokens(1, 1))
        before = session.launches()
        generation.step(tokens(1, 1))
        return session.launches() - before

    assert launches(8) - launches(4) == 4 * 6
