"""The state of Qwen3.5's exports from step to step. `test_exports.py` runs each of them once more."""

import numpy as np
import pytest

from support.compare import assert_logits_close, assert_same_bits
from support.generation import Generation, Style, decode, reference_logits, tokens
from support.provider import REFUSED
from support.values import download

FP16, GDN, BF16 = "qwen35-int4-fp16", "qwen35-int4-fp16-gdn", "qwen35-int4-bf16-graph"


def check(provider, folder, chunks, batch=1, **how):
    session, ids = provider.open(folder), tokens(batch, sum(chunks))
    generation = Generation(session, folder, batch=batch, capacity=sum(chunks), **how)
    in_one_step = reference_logits(folder, ids, [sum(chunks)])
    assert_logits_close(generation.feed(ids, chunks), in_one_step, generation.dtype)
    assert (session.stats["declined"], session.stats["fallbacks"]) == ({}, 0)
    return session


def states(generation):
    return {name: download(value) for name, value in generation.cache.items() if name.startswith("past.")}


def assert_same_states(got, want):
    assert len(want) == 6
    for name, state in want.items():
        assert_same_bits(got[name], state, name)


@pytest.mark.parametrize("name", [FP16, GDN])
@pytest.mark.parametrize(
    "how",
    [{"style": Style.FIXED}, {"style": Style.GROWING_MASK, "alternate": True}, {"style": Style.PLAIN}],
    ids=["in place", "alternating", "fresh"],
)
def test_state_advances_once_a_step(nibble, export, name, how):
    session = check(nibble, export(name), [3, 2] + [1] * 6, **how)
    assert session.stats["replays"] >= 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", [FP16, GDN, BF16, "qwen35-int4-cpu"])
def test_chunked_prefill_and_200_steps(each_arch, export, name):
    session = check(each_arch, export(name), [100, 37] + [1] * 200, batch=2, style=Style.FIXED)
    assert session.stats["replays"] >= 195


@pytest.mark.parametrize("name", [FP16, pytest.param(BF16, marks=pytest.mark.gpu)])
def test_fusion_changes_no_bits(nibble, export, name):
    def run(fusion):
        generation = Generation(nibble.open(export(name), fusion=fusion), export(name), Style.FIXED)
        logits = generation.feed(tokens(1, 5), decode(3, 2))
        return logits, states(generation), generation.session.kernels()

    fused, apart = run(1), run(0)
    assert_same_bits(fused[0], apart[0])
    assert_same_states(fused[1], apart[1])
    assert fused[2] - apart[2] == {"linear_attention_fused", "output_gate"}
    assert apart[2] - fused[2] >= {"linear_attention", "linear_attention_gate", "lp_norm"}


@pytest.mark.parametrize("name", [FP16, GDN, pytest.param(BF16, marks=pytest.mark.gpu)])
def test_batch_invariance(nibble, export, name, on_gpu):
    session, ids = nibble.open(export(name), batch_invariant=1), tokens(2, 10 if on_gpu else 4)
    together, alone = (Generation(session, export(name), Style.FIXED, batch) for batch in (2, 1))
    assert_same_bits(alone.feed(ids[1:], [2, ids.shape[1] - 3, 1]), together.step(ids)[1:])
    assert_same_states(states(alone), {name: state[1:] for name, state in states(together).items()})


@pytest.mark.parametrize("alternate", [False, True], ids=["in place", "alternating"])
def test_a_fault_leaves_every_state_unchanged(nibble, export, alternate):
    """Ids are checked before the recurrent layers, but lengths and positions only after them."""
    generation = Generation(nibble.open(export(FP16)), export(FP16), Style.GROWING_MASK, alternate=alternate)
    generation.feed(tokens(1, 4), decode(2, 2))
    before, good = states(generation), tokens(1, 1)
    for ids, message in [(np.array([[9999]]), "9999"), (good, "position 5000")]:
        generation.first_position = 5000 - 4 if ids is good else 0
        with pytest.raises(REFUSED, match=message):
            generation.step(ids)
        assert_same_states(states(generation), before)
    generation.first_position = 0
    with pytest.raises(REFUSED, match="must be at least 3"):
        generation.step(tokens(1, 3), lengths=[2], width=7)
    assert_same_states(states(generation), before)


def test_the_program_carries_the_state(cli, export):
    cli.run("parity", export(FP16), "--prompt-length", 3, "--tokens", 4)
