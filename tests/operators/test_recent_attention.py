"""Format version 2 of the packed cache, whose first and newest tokens are exact, against float64 attention."""

from dataclasses import replace

import numpy as np
import pytest

from support.compare import assert_same_bits
from support.marks import slow
from support.packed_attention import PackedAttention
from support.provider import REFUSED, Bound
from support.recent_attention import FIRST, SPARE, STATES, RecentAttention, RecentRagged
from support.values import BF16, FP16, download, normal

QWEN3 = RecentAttention(heads=8, size=128, packed=True, rotary=128, norm=True, recent=128)
SMALL = RecentAttention(keys="turbo4", values="turbo2", centred=True)
ODD = RecentAttention(
    BF16, heads=9, kv_heads=1, size=200, keys="q8", values="q8", window=50, sink=True, softcap=3, recent=5
)
DECODE, SHORT = {"packed_check", "packed_decode"}, {"packed_check", "packed_append", "packed_decode"}
FLASH = {"packed_check", "packed_append", "packed_expand", "packed_join", "packed_keep"}
MIXED_STEP = [(0, 3), (70, 1), (64, 40), (0, 0), (0, 50), (300, 16), (129, 17), (2, 1)]


@pytest.mark.parametrize("lengths", [[1, 2, 4, 5, 17], [128, 129, 132, 133, 134], [148, 149, 150, 293], [800]], ids=str)
def test_decode(nibble, lengths):
    assert QWEN3.check(nibble, lengths, 1).kernels("packed_") == DECODE


@pytest.mark.parametrize(
    ("lengths", "new"),
    [
        ([2], 2),
        ([5, 30, 45, 600], 3),
        ([16], 16),
        ([59, 18], 16),
        ([2, 3, 1], 3),
        ([17], 17),
        ([19, 60], 17),
        ([150], 150),
        ([400], 130),
        ([5, 70, 1], 70),
    ],
    ids=str,
)
def test_several_tokens(nibble, lengths, new):
    assert SMALL.check(nibble, lengths, new).kernels("packed_") == (FLASH if new > SPARE else SHORT)


@pytest.mark.parametrize("attention", [slow(ODD), pytest.param(QWEN3, marks=pytest.mark.gpu)], ids=["odd", "qwen3"])
def test_other_forms(nibble, attention):
    assert attention.check(nibble, [600, 3, 53], 1).kernels("packed_") == DECODE
    assert attention.check(nibble, [170, 5], 5).kernels("packed_") == SHORT
    assert attention.check(nibble, [500], 300).kernels("packed_") == FLASH


@pytest.mark.parametrize(
    ("sequences", "copies"),
    [([(0, 1), (3, 1), (0, 0), (700, 1), (43, 1), (44, 1)], 0), (MIXED_STEP, 2)],
    ids=["decode", "mixed"],
)
def test_a_ragged_step(nibble, sequences, copies):
    step = RecentRagged(SMALL, sequences, padding=3, copies=copies)
    session = nibble.open(step.case.model())
    step.check_on(session)
    assert session.kernels("packed_") == (FLASH | DECODE if copies else DECODE)


@pytest.mark.parametrize("idle", [0, 3], ids=["by_sequence", "by_token"])
def test_prefills_that_share_blocks_see_their_own_exact_rows(nibble, idle):
    """The second block holds some of the newest rows, and the first the first rows. Each sequence has others."""
    step = RecentRagged(SMALL, [(70, 17), (70, 18), (64, 19)] + [(0, 0)] * idle)
    for b in (1, 2):
        step.table[b, :2] = step.case.feeds["table"][b, :2] = step.table[0, :2]
        for past in ("past_k", "past_v"):
            step.parts[b].feeds[past][:, :, :64] = step.parts[0].feeds[past][:, :, :64]
        own = step.parts[b].feeds
        SMALL.match_oldest_key(own["past_recent"][0], own["past_k"][0], step.sequences[b][0])
        step.case.feeds["past_recent"][step.slots[b, 0]] = own["past_recent"][0]
    session = nibble.open(step.case.model())
    step.check_on(session)
    assert "packed_join" in session.kernels()


@pytest.mark.parametrize("attention", [SMALL, QWEN3, slow(ODD)], ids=["turbo4", "turbo3", "q8"])
def test_going_back_too_far_is_refused_before_anything_changes(nibble, attention):
    longest = attention.recent + 60
    prompt = attention.case([longest] * 2, longest, capacity=longest + 1)
    session = nibble.open(prompt.model())
    outputs = session.run(prompt.feeds)
    state = {past: outputs[present] for present, past in STATES.items()}
    token = {name: prompt.feeds[name][:, :1].copy() for name in "qkv" if name in prompt.feeds}
    bound = Bound(
        session, token | state | {"seqlens_k": np.zeros(2, np.int32)} | {"total": prompt.feeds["total"] + 1}, STATES
    )

    def step(start):
        """The first sequence just goes on."""
        return bound.run({"seqlens_k": np.array([longest, start], np.int32)})

    # One more than is promised happens to be right too.
    for start in (longest - SPARE - 2, longest - 40, FIRST + 1):
        with pytest.raises(REFUSED, match=f"goes on from {start} tokens.* go back by at most {SPARE} "):
            step(start)
    for past, rows in state.items():
        assert_same_bits(download(bound.inputs[past]), rows, past)
    assert np.isfinite(step(longest - SPARE)["Y"]).all()
    # What counts is the longest that it has been.
    with pytest.raises(REFUSED, match="go back"):
        step(longest - SPARE - 2)
    for start in (FIRST, 0):
        assert np.isfinite(step(start)["Y"]).all()


@pytest.mark.parametrize("attention", [SMALL, slow(ODD)], ids=["turbo4", "q8"])
def test_a_ragged_step_refuses_going_back_too_far_but_not_another_computations_rows(nibble, attention):
    longest = attention.recent + 60
    prompt, token = RecentRagged(attention, [(0, longest)] * 2), RecentRagged(attention, [(longest, 1)] * 2)
    session = nibble.open(prompt.case.model())
    outputs = prompt.run(session)
    state = {past: outputs[present] for present, past in STATES.items()}
    # Another computation differs by far less than this fifth.
    state["past_recent"] += normal(np.random.default_rng(0), FP16, *state["past_recent"].shape, std=0.2)
    places = {"table": prompt.table, "recent_slots": prompt.slots[:, [1, 1]].copy()}
    bound = Bound(session, token.case.feeds | state | places, STATES)

    def step(start):
        return bound.run({"past_lengths": np.array([longest, start], np.int32)})

    for start in (longest - SPARE - 2, longest - 40, FIRST + 1):
        with pytest.raises(REFUSED, match=f"goes on from {start} tokens.* go back by at most {SPARE} "):
            step(start)
    for past, rows in state.items():
        assert download(bound.inputs[past]).tobytes() == rows.tobytes(), past
    for start in (longest - SPARE, FIRST, 0):
        assert np.isfinite(step(start)["Y"]).all()


def test_chunks_and_steps_back_change_no_bits_under_batch_invariance(nibble):
    prompt = SMALL.case([330], 330, capacity=330)
    session = nibble.open(prompt.model(), batch_invariant=1)
    whole = SMALL.run_in_place(prompt, session)
    SMALL.verify(prompt, whole)
    state = {past: prompt.feeds[past] for past in STATES.values()}

    def step(start, end, wrong=0):
        """The last `wrong` tokens are others than the prompt's."""
        feeds = {name: prompt.feeds[name][:, start:end].copy() for name in "qkv"}
        for tokens in feeds.values():
            tokens[:, end - start - wrong :] *= -1
        feeds |= {"seqlens_k": np.array([end - 1], np.int32), "total": np.array(end, np.int32)}
        outputs = session.run(feeds | state)
        state.update({past: outputs[present] for present, past in STATES.items()})
        assert_same_bits(outputs["Y"][:, : end - start - wrong], whole["Y"][:, start : end - wrong], str(start))

    for arguments in [
        (0, 3, 1),
        (2, 3),
        (3, 250, SPARE),
        (234, 235),
        (235, 243, 7),
        (236, 252, 16),
        (236, 329),
        (329, 330),
    ]:
        step(*arguments)
    for present, past in STATES.items():
        assert_same_bits(state[past], whole[present], present)


@pytest.mark.parametrize("new", [1, 20])
def test_replay_follows_the_lengths_and_a_fault_leaves_the_rows_alone(nibble, new):
    cases = [
        SMALL.case(lengths, new, capacity=600, total=600) for lengths in ([50, 30], [31, 60], [550, 21], [40, 600])
    ]
    session = nibble.open(cases[0].model())
    step = Bound(session, cases[0].feeds, STATES)
    for case in cases:
        SMALL.verify(case, step.run(case.feeds))
    assert session.stats["replays"] >= 2
    assert not session.kernels("attention_copy_past")
    with pytest.raises(REFUSED, match="is 601, but the cache is full at 600"):
        step.run(cases[0].feeds | {"seqlens_k": np.array([49, 600], np.int32)})
    np.testing.assert_array_equal(download(step.inputs["past_recent"]), cases[0].feeds["past_recent"])


def test_bad_slots_are_refused_before_anything_changes(nibble):
    step = RecentRagged(SMALL, [(0, 1), (40, 1)])
    feeds, session = step.case.feeds, nibble.open(step.case.model())
    bound = Bound(session, feeds, STATES)
    for place, slot in [((0, 1), -1), ((1, 0), -1), ((1, 1), 5), ((0, 0), 5)]:
        slots = step.slots.copy()
        slots[place] = slot
        with pytest.raises(REFUSED, match=f"recent_slots has {slot}, but past_recent has 5 slots"):
            bound.run(feeds | {"recent_slots": slots})
        for past in STATES.values():
            np.testing.assert_array_equal(download(bound.inputs[past]), feeds[past], past)
    with pytest.raises(REFUSED, match=r"recent_slots has shape \[2, 1\]"):
        session.run(feeds | {"recent_slots": step.slots[:, :1].copy()})


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"recent_tokens": None}, "recent_tokens is missing"),
        ({"recent_tokens": 0}, "recent_tokens is 0, but must be from 1 to 1024"),
        ({"recent_tokens": 1025}, "recent_tokens is 1025"),
        ({"format_version": 1}, "recent_tokens needs format_version=2"),
        ({"format_version": 1, "recent_tokens": None}, "present_recent need format_version=2"),
        ({"sliding_window_cache": 1, "local_window_size": 4}, "sliding_window_cache=1 with format_version=2"),
    ],
)
def test_bad_attributes_are_refused_at_load(nibble, attributes, reason):
    with pytest.raises(REFUSED, match=reason):
        nibble.open(SMALL.case([5], 1, attributes=attributes).model())


def test_missing_or_misshapen_rows_are_refused(nibble):
    with pytest.raises(REFUSED, match="format_version=2 needs past_recent and present_recent"):
        nibble.open(PackedAttention().case([5], 1, attributes={"format_version": 2, "recent_tokens": 8}).model())
    with pytest.raises(REFUSED, match="cannot be combined with is_causal=0"):
        nibble.open(RecentRagged(replace(SMALL, causal=False), [(5, 1)]).case.model())
    case = SMALL.case([5], 1)
    with pytest.raises(REFUSED, match=r"past_recent has shape \[1, 2, 0, 128\], but must be \[1, 2, 44, 128\]"):
        nibble.open(case.model()).run(case.feeds | {"past_recent": case.feeds["past_recent"][:, :, :0]})
