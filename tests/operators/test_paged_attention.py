"""PagedAttention against float64, and against the bits of GroupQueryAttention."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from support.attention import CACHES, Attention
from support.compare import assert_same_bits, bits
from support.packed_attention import PackedAttention
from support.paged_attention import INPUTS, Ragged
from support.provider import REFUSED, Bound
from support.quantized_attention import Quantized
from support.values import BF16, download

LLAMA = Attention(packed=True, rotary=64, table_rows=4352)
QWEN3 = Attention(BF16, size=128, rotary=128, norm=True, table_rows=4352)
TURBO = PackedAttention(rotary=64, table_rows=4352)
SINGLE = [(0, 1), (15, 1), (0, 0), (127, 1), (128, 1), (700, 1), (32, 1)]
DRAFTS = [(0, 3), (125, 16), (40, 0), (300, 1), (508, 5)]
MIXED = [(200, 1), (0, 70), (0, 0), (120, 17), (511, 2), (250, 130), (31, 1)]
CHECKS = {"attention_paged_lengths", "attention_paged_work"}

FORMS = {
    "llama": {"attention": LLAMA, "block_size": 64},
    "qwen3-bf16-onnxruntime": {"attention": QWEN3, "block_size": 16, "token_major": True},
    "turbo3": {"attention": TURBO},
    "int8": {"attention": Quantized()},
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def check(provider, *steps, **form):
    """Runs the steps on one session, and returns it."""
    cases = [Ragged(sequences=sequences, **form) for sequences in steps]
    session = provider.open(cases[0].case.model())
    for ragged in cases:
        ragged.check_on(session)
    return session


@each_form
def test_single_tokens_take_one_launch(each_arch, form):
    session = check(each_arch, SINGLE, [(1000, 1)], padding=3, **form)
    assert session.kernels() - CHECKS in ({"attention_decode"}, {"packed_decode"})


def test_many_sequences_of_any_lengths(each_arch):
    """With so many the emulator's multiprocessors have two blocks each. The long sequence lies across several."""
    check(each_arch, [*((17 * b, 1) for b in range(12)), (2500, 1), (9, 1)], **FORMS["llama"])


@each_form
def test_drafts_need_no_prefill(each_arch, form):
    kernels = check(each_arch, DRAFTS, padding=5, **form).kernels()
    assert kernels - CHECKS in ({"attention_prepare", "attention_decode"}, {"packed_append", "packed_decode"})


def test_a_query_tile_is_halved_where_blocks_would_be_idle(each_arch):
    """With one KV head and one tile of keys, even the emulator's four multiprocessors leave room for that."""
    check(each_arch, [(100, 4)], [(60, 3)], attention=replace(LLAMA, heads=4, kv_heads=1))


@each_form
def test_mixed_steps(each_arch, form):
    session = check(each_arch, MIXED, [(0, 40)], SINGLE, padding=19, longest=0, **form)
    assert session.kernels("attention_prefill")
    assert session.kernels() & {"attention_decode", "packed_decode"}


@pytest.mark.parametrize("form", ["turbo3", "int8"])
def test_prompts_among_many_sequences_are_expanded(nibble, form):
    """A warp looks at 32 of every fourth sequence at once. It finds two prompts in its first look, one in the next."""
    mix = [(0, 0)] * 140
    mix[1], mix[2], mix[125], mix[133] = (40, 17), (9, 1), (0, 20), (3, 18)
    assert check(nibble, mix, **FORMS[form]).kernels("attention_prefill")


@each_form
def test_a_window_reads_no_block_that_has_left_it(each_arch, form):
    for window in (5, 150):
        check(each_arch, SINGLE, MIXED, **form | {"attention": replace(form["attention"], window=window)})


@each_form
def test_the_bits_are_those_of_a_contiguous_cache_in_any_mix(each_arch, form):
    provider, steps = each_arch.with_options(batch_invariant=1), (MIXED, [(1100, 1), (3, 1)], [(1020, 7), (600, 1)])
    cases = [Ragged(sequences=sequences, padding=2, **form) for sequences in steps]
    paged, contiguous = provider.open(cases[0].case.model()), provider.open(cases[0].parts[0].model())
    for ragged in cases:
        outputs = ragged.check_on(paged)
        for b, part in ragged.parts.items():
            for name, want in Bound(contiguous, part.feeds, CACHES).run().items():
                assert_same_bits(ragged.outputs_of(b, outputs)[name], want, f"{name} of sequence {b}")


def random_mix(rng, sequences, most_past, most_new):
    counts = rng.choice([0, 1, 1, 1, min(4, most_new), most_new], sequences)
    return [(int(most_past ** rng.random()) - 1, int(count)) for count in counts]


@pytest.mark.parametrize("invariant", [0, 1])
@pytest.mark.parametrize("most_new", [1, 20])
def test_one_recording_serves_every_mix_of_a_bucket(each_arch, most_new, invariant):
    rng, tokens, bound = np.random.default_rng(most_new), 6 * most_new, None
    for _ in range(10):
        mix = random_mix(rng, 6, 1500, most_new)
        padding = tokens - sum(new for _, new in mix)
        ragged = Ragged(LLAMA, mix, 64, padding=padding, longest=most_new, columns=24, blocks=150)
        if bound is None:
            session = each_arch.open(ragged.case.model(), batch_invariant=invariant)
            bound = Bound(session, ragged.case.feeds, CACHES)
        ragged.verify(bound.run(ragged.case.feeds))
    assert (session.stats["captures"], session.stats["patches"]) == (1, 0)
    assert session.stats["replays"] >= 8


@pytest.mark.gpu
@each_form
@pytest.mark.parametrize("invariant", [0, 1])
@pytest.mark.parametrize(("sequences", "most_new"), [(3, 1), (40, 1), (200, 1), (60, 150)])
def test_more_work_than_multiprocessors(each_arch, form, invariant, sequences, most_new):
    mix = [*random_mix(np.random.default_rng(sequences), sequences, 600, most_new), (4000, 1)]
    check(each_arch.with_options(batch_invariant=invariant), mix, **form)


@pytest.mark.gpu
@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize("block_size", [16, 256])
@pytest.mark.parametrize("size", [24, 80, 128, 256, 512])
def test_head_and_block_sizes(each_arch, size, block_size, token_major):
    attention = Attention(heads=18, size=size, window=300)
    check(each_arch, SINGLE, MIXED, attention=attention, block_size=block_size, token_major=token_major)


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        {"attention": Attention(size=32, heads=6, rotary=16, interleaved=True, softcap=3, scale=0.3, sink=True)},
        {"attention": Quantized(code="int4", per_channel="v"), "token_major": True},
        {"attention": Quantized(code="fp8", per_channel="kv"), "token_major": True},
    ],
    ids=["attributes", "int4", "fp8"],
)
def test_other_forms(each_arch, form):
    check(each_arch, SINGLE, MIXED, **form)


@pytest.mark.parametrize("window", [-1, 40])
def test_without_causality_a_query_sees_all_of_its_step(each_arch, window):
    check(
        each_arch, MIXED, **FORMS["qwen3-bf16-onnxruntime"] | {"attention": replace(QWEN3, causal=False, window=window)}
    )


def test_position_ids_pick_the_rotation(each_arch):
    check(each_arch, SINGLE, MIXED, attention=LLAMA, position_shift=2000, padding=2)


def test_a_batch_of_one_with_no_metadata_and_caches_that_are_not_shared(each_arch):
    ragged = Ragged(LLAMA, MIXED)
    ragged.case.feeds["q"] = ragged.case.feeds["q"][None]
    del ragged.case.feeds["metadata"], ragged.case.nodes[0].input[-1]
    outputs = each_arch.open(ragged.case.model()).run(ragged.case.feeds)
    assert outputs["Y"].ndim == 3
    ragged.verify(outputs)


@pytest.mark.parametrize("padding", [0, 1, 20])
def test_a_step_without_tokens(nibble, padding):
    check(nibble, [(5, 0), (0, 0)], [], attention=LLAMA, padding=padding)


def with_slots(ragged, slots):
    ragged.case.feeds["slot_mapping"] = np.array(slots, np.int32)
    ragged.case.nodes[0].input[INPUTS.split().index("slot_mapping")] = "slot_mapping"


def test_slot_mapping_says_where_tokens_are_written(each_arch):
    """The first token is in the cache already and goes nowhere. The second goes to a spare block, and is not seen."""
    ragged = Ragged(sequences=[(20, 1), (7, 1), (3, 1)], **FORMS["qwen3-bf16-onnxruntime"])
    plain = ragged.check_on(each_arch.open(ragged.case.model()))
    spare = next(block for block in range(len(plain["present_k"])) if block not in ragged.table)
    own = [(ragged.table[b, past // 16], past % 16) for b, (past, _) in enumerate(ragged.sequences)]
    want = {}
    for present, past in CACHES.items():
        ragged.case.feeds[past][own[0]] = ragged.case.feeds[past][own[1]] = 0
        want[present] = ragged.case.feeds[past].copy()
        want[present][spare, 9], want[present][own[2]] = plain[present][own[1]], plain[present][own[2]]
    with_slots(ragged, [-1, spare * 16 + 9, own[2][0] * 16 + own[2][1]])
    outputs = ragged.run(each_arch.open(ragged.case.model()))
    for name in CACHES:
        np.testing.assert_array_equal(bits(outputs[name]), bits(want[name]), name)
    assert_same_bits(outputs["Y"][2], plain["Y"][2])
    assert (outputs["Y"][:2] != plain["Y"][:2]).any(axis=1).all(), "reads follow the table"


def two_layers(ragged):
    """Adds a node with the same tokens, and a table and caches of its own."""
    case, own = ragged.case, ["past_k", "past_v", "table"]
    second = helper.make_node("", [], [])
    second.CopyFrom(case.nodes[0])
    second.input[:] = [f"{name}2" if name in own else name for name in second.input]
    second.output[:], second.name = [f"{name}2" for name in second.output], "second"
    case.nodes.append(second)
    case.feeds |= {f"{name}2": case.feeds[name].copy() for name in own}
    case.expected = case.expected | {f"{name}2": array for name, array in case.expected.items()}
    return CACHES | {f"{present}2": f"{past}2" for present, past in CACHES.items()}


@pytest.mark.parametrize("sequences", [[(40, 1), (70, 1)], [(40, 1), (50, 21)]], ids=["single", "mixed"])
@pytest.mark.parametrize(
    ("name", "at", "value", "message"),
    [
        ("offsets", 0, 1, "cumulative_sequence_length begins with 1, but must begin with 0"),
        ("offsets", 2, 0, "cumulative_sequence_length falls to 0, below 1"),
        ("offsets", 1, -(2**31), "cumulative_sequence_length falls to -2147483648, below 0"),
        ("offsets", 2, 99, "cumulative_sequence_length reaches 99, but the step has"),
        ("past_lengths", 1, -1, "past_seqlens has -1, but must be at least 0"),
        ("past_lengths", 0, 96, "length is 97, but a row of block_table holds 96 tokens"),
        ("past_lengths", 0, 2**31 - 1, "length is 2147483648, but a row of block_table holds 96 tokens"),
        ("past_lengths", 0, 64, "block_table gives a sequence block -1, but the cache has 7 blocks"),
        ("past_lengths", 0, 90, "position 90 is outside the rotary table of 90 rows"),
        ("table", (1, 0), 7, "block_table gives a sequence block 7, but the cache has 7 blocks"),
        ("table2", (1, 2), -(2**31), "block_table gives a sequence block -2147483648"),
    ],
)
def test_a_bad_step_changes_no_cache_and_the_next_one_runs(nibble, sequences, name, at, value, message):
    ragged = Ragged(replace(LLAMA, table_rows=90), sequences)
    caches, feeds = two_layers(ragged), ragged.case.feeds
    bound, bad = Bound(nibble.open(ragged.case.model()), feeds, caches), feeds[name].copy()
    bad[at] = value
    with pytest.raises(REFUSED, match=message):
        bound.run({name: bad})
    for past in caches.values():
        np.testing.assert_array_equal(bits(download(bound.inputs[past])), bits(feeds[past]), past)
    ragged.verify(bound.run({name: feeds[name]}))


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"longest": 1}, {}, "a sequence has 20 tokens, but attention_metadata allows 1 at most"),
        ({"longest": 9}, {}, "a sequence has 20 tokens, but attention_metadata allows 16 at most"),
        ({"longest": -1}, {}, "attention_metadata bounds a sequence's tokens by -1"),
        ({"block_size": 24}, {}, "block size of 24 must be a power of two from 16"),
        ({"block_size": 16, "attention": TURBO}, {}, "a packed cache needs at least 32"),
        ({"position_shift": 0}, {"positions": np.full(20, 4352)}, "position 4352 is outside the rotary table"),
        ({}, {"past_lengths": np.zeros(2, np.int32)}, r"past_seqlens has shape \[2\], but .* needs 1 numbers"),
        ({}, {"past_v": np.zeros((1, 2, 32, 64), np.float16)}, r"value_cache has shape \[1, 2, 32, 64\], but must be"),
    ],
)
def test_refused_steps(nibble, options, change, message):
    case = Ragged(**{"attention": LLAMA, "sequences": [(3, 20)]} | options).case
    with pytest.raises(REFUSED, match=message):
        nibble.open(case.model()).run(case.feeds | change)


@pytest.mark.parametrize("slot", [-2, 96])
def test_a_slot_outside_the_cache_is_refused(nibble, slot):
    ragged = Ragged(LLAMA, [(3, 1)])
    with_slots(ragged, [slot])
    with pytest.raises(REFUSED, match=f"slot_mapping has {slot}, but the cache has 96 slots"):
        ragged.run(nibble.open(ragged.case.model()))


def test_caches_whose_update_would_be_lost_are_refused(nibble):
    case = Ragged(LLAMA, [(3, 1)]).case
    case.expected = {"Y": case.expected["Y"]}
    with pytest.raises(REFUSED, match="key_cache_out and value_cache_out must be"):
        nibble.open(case.model())


REFUSED_ATTRIBUTES = {"kv_cache_layout": "LATENT", "rotary_offset": 8, "v_head_size": 32, "k_cache_dtype": "float4e2m1"}


@pytest.mark.parametrize(("name", "value"), [*REFUSED_ATTRIBUTES.items(), ("scale", -1.0), ("local_window_size", 0)])
def test_refused_attributes(nibble, name, value):
    case = Ragged(LLAMA, [(3, 1)]).case
    case.nodes[0].attribute.append(helper.make_attribute(name, value))
    with pytest.raises(REFUSED, match=name):
        nibble.open(case.model())


def test_these_tests_know_all_of_onnx_runtimes_schema():
    (schema,) = (schema for schema in get_all_operator_schema() if schema.name == "PagedAttention")
    served = (
        "num_heads kv_num_heads scale softcap local_window_size is_causal do_rotary rotary_interleaved qk_norm_epsilon "
        "k_quant_type v_quant_type v_cache_dtype"
    )
    assert set(schema.attributes) == {*served.split(), *REFUSED_ATTRIBUTES}
    assert (len(schema.inputs), len(schema.outputs)) == (INPUTS.split().index("metadata") + 1, 3)
