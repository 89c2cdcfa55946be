"""The state of Qwen3.5's exports from step to step. `test_exports.py` runs each of them once more."""

import numpy as np
import pytest

from support import whole_hybrid
from support.compare import MODEL_FACTOR, TOLERANCE, assert_close, assert_logits_close, assert_same_bits, errors
from support.generation import Generation, Style, decode, reference_logits, tokens
from support.marks import slow
from support.provider import REFUSED
from support.values import FP32

FP16, GDN, BF16, CPU = "qwen35-int4-fp16", "qwen35-int4-fp16-gdn", "qwen35-int4-bf16-graph", "qwen35-int4-cpu"
STYLES = {
    "in place": {"style": Style.FIXED},
    "alternating": {"style": Style.GROWING_MASK, "alternate": True},
    "fresh": {"style": Style.PLAIN},
}


def states(generation):
    return {name: x for name, x in generation.past().items() if name.startswith("past.")}


def check(provider, export, name, chunks, batch=1, **how):
    """Against float64, and against the CPU provider. That lacks GatedDeltaNet, so it runs the other fp16 export."""
    session, ids = provider.open(export(name)), tokens(batch, sum(chunks))
    generation = Generation(session, export(name), batch=batch, capacity=sum(chunks), **how)
    logits, want = generation.feed(ids, chunks), whole_hybrid.prefill(export(name), ids)
    on_cpu = reference_logits(export(FP16 if name == GDN else name), ids, [sum(chunks)])
    bound = MODEL_FACTOR * TOLERANCE[generation.dtype]
    if ids.size > 300 and generation.dtype != FP32:
        # In the mean, the error stays near that of float64 nodes that only round their results.
        ideal = whole_hybrid.prefill(export(name), ids, generation.dtype)["logits"]
        assert np.linalg.norm(errors(logits, want["logits"])) < 1.4 * np.linalg.norm(errors(ideal, want["logits"]))
    assert_close(logits, want["logits"], bound, "logits against float64")
    assert_close(logits, on_cpu, bound, "logits against the CPU provider")
    for past, state in states(generation).items():
        # By its norm: the elements of a state are products, whose errors differ too widely for one bound.
        present = want[past.replace("past", "present")]
        error = np.linalg.norm(state.astype(np.float64) - present) / np.linalg.norm(present)
        assert error < MODEL_FACTOR * TOLERANCE[generation.dtype], past
    assert (session.stats["declined"], session.stats["fallbacks"]) == ({}, 0)
    return session


def assert_same_states(got, want):
    assert len(want) == 6
    for name, state in want.items():
        assert_same_bits(got[name], state, name)


@pytest.mark.parametrize("name", [FP16, GDN, CPU])
def test_the_float64_model_agrees_with_the_cpu_provider(export, name):
    ids = tokens(2, 9)
    assert_logits_close(
        reference_logits(export(name), ids, [9]), whole_hybrid.prefill(export(name), ids)["logits"], FP32
    )


@pytest.mark.parametrize("name", [FP16, GDN])
@pytest.mark.parametrize("style", STYLES)
def test_state_advances_once_a_step(nibble, export, name, style):
    session = check(nibble, export, name, [3, 2] + [1] * 6, **STYLES[style])
    assert session.stats["replays"] >= 3


@pytest.mark.slow
@pytest.mark.parametrize("name", [FP16, GDN])
@pytest.mark.parametrize("style", STYLES)
def test_state_advances_once_in_replayed_chunks(nibble, export, name, style):
    session = check(nibble, export, name, [33] * 5, **STYLES[style])
    assert session.stats["replays"] >= 2
    assert session.stats["kernels"]["linear_attention_chunk_state"] == 5 * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "style"),
    [
        pytest.param(name, style, marks=[] if style == emulated else [pytest.mark.gpu])
        for name, emulated in {FP16: "in place", GDN: "alternating", BF16: "fresh", CPU: "in place"}.items()
        for style in STYLES
    ],
)
def test_chunked_prefill_and_200_steps(each_arch, export, name, style, on_gpu):
    session = check(each_arch, export, name, [100, 37] + [1] * 200, batch=1 + on_gpu, **STYLES[style])
    assert session.stats["replays"] >= 195
    assert bool(session.kernels("linear_attention_chunk")) == (name != CPU)


@pytest.mark.parametrize("name", [FP16, pytest.param(BF16, marks=pytest.mark.gpu)])
def test_fusion_changes_no_bits(nibble, export, name):
    def run(fusion):
        generation = Generation(nibble.open(export(name), fusion=fusion), export(name), Style.FIXED)
        logits = generation.feed(tokens(1, 38), [33, 3, 1, 1])
        return logits, states(generation), generation.session.kernels()

    fused, apart = run(1), run(0)
    assert_same_bits(fused[0], apart[0])
    assert_same_states(fused[1], apart[1])
    one_kernel = {"decode_step_pf", "decode_step_clear"}
    assert (
        fused[2] - apart[2] == {"linear_attention_fused", "output_gate", "delta_step", "check_positions"} | one_kernel
    )
    assert apart[2] - fused[2] >= {"linear_attention", "linear_attention_gate", "lp_norm", "rotary", "commit_state"}


@pytest.mark.parametrize("name", [FP16, GDN, pytest.param(BF16, marks=pytest.mark.gpu)])
def test_batch_invariance(nibble, export, name, on_gpu):
    session, ids = nibble.open(export(name), batch_invariant=1), tokens(2, 10 if on_gpu else 4)
    together, alone = (Generation(session, export(name), Style.FIXED, batch) for batch in (2, 1))
    assert_same_bits(alone.feed(ids[1:], [2, ids.shape[1] - 3, 1]), together.step(ids)[1:])
    assert_same_states(states(alone), {name: state[1:] for name, state in states(together).items()})


@pytest.mark.slow
@pytest.mark.parametrize("name", [FP16, GDN, BF16, CPU])
def test_batch_invariance_of_a_long_prompt(each_arch, export, name):
    """Without the option, a step of this size would take the recurrence in chunks."""
    session, ids = each_arch.open(export(name), batch_invariant=1), tokens(3, 70)
    together = Generation(session, export(name), Style.FIXED, 3, capacity=96)
    logits, final = together.step(ids)[1:2], {name: state[1:2] for name, state in states(together).items()}
    for chunks in ([70], [33, 37], [1] * 70):
        alone = Generation(session, export(name), Style.PLAIN)
        assert_same_bits(alone.feed(ids[1:2], chunks), logits)
        assert_same_states(states(alone), final)


@pytest.mark.parametrize("name", [FP16, slow(GDN)])
def test_a_fault_in_a_long_step_leaves_every_state_unchanged(nibble, export, name):
    generation = Generation(nibble.open(export(name)), export(name), Style.GROWING_MASK)
    generation.step(tokens(1, 3))
    before, ids = states(generation), tokens(1, 33)
    with pytest.raises(REFUSED, match="9999"):
        generation.step(np.where(np.arange(33) == 32, 9999, ids))
    assert_same_states(states(generation), before)
    generation.first_position = 1000
    with pytest.raises(REFUSED, match=r"position 10[23]\d"):
        generation.step(ids)
    assert_same_states(states(generation), before)
    assert generation.session.kernels("linear_attention_chunk_state")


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
