"""The one-kernel step gives the bits of the chain of launches, and says when it does not run."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from nibble_models.shapes import SHAPES, Shape
from support.compare import assert_same_bits
from support.generation import Generation, Style, tokens
from support.marks import slow
from support.models import DECODERS, MIXED, RECENT
from support.program import edit_graph
from support.provider import REFUSED

STEP = "decode_step_pf"
# Slices of K that are uneven, and longer than a warp's span; blocks with several batches of tiles.
WIDE = Shape(2, 1280, 5504, 4, 1, 128, 1040, qk_norm=True, context=1024)


def logits(nibble, folder, batch, chunks, style=Style.FIXED, **options):
    session = nibble.open(folder, **options)
    generation = Generation(session, folder, style, batch, capacity=sum(chunks) + 3)
    return session, generation.feed(tokens(batch, sum(chunks)), chunks), generation.past()


def check(nibble, folder, batch, chunks, style=Style.FIXED, **options):
    session, got, cache = logits(nibble, folder, batch, chunks, style, **options)
    chain, want, chain_cache = logits(nibble, folder, batch, chunks, style, persistent=0, **options)
    short = sum(batch * chunk <= 8 for chunk in chunks)
    assert session.stats["kernels"].get(STEP) == session.stats["persistent_steps"] == short, session.stats[
        "chain_reasons"
    ]
    assert STEP not in chain.kernels()
    assert_same_bits(got, want, "logits")
    for name, rows in cache.items():
        assert rows.tobytes() == chain_cache[name].tobytes(), name


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("batch", [1, 3, 8])
def test_single_tokens_have_the_chains_bits(nibble, seeded, name, batch):
    shape, form = DECODERS[name]
    check(nibble, seeded(shape, **form), batch, [1, 1, 17, 1, 1, 1])


@pytest.mark.parametrize("batch", [1, 4, 7])
def test_long_slices_have_the_chains_bits(nibble, seeded, batch):
    check(nibble, seeded(WIDE), batch, [1, 1])


@pytest.mark.parametrize("invariant", [0, 1])
def test_keys_that_several_blocks_share_have_the_chains_bits(nibble, seeded, invariant):
    shape, form = DECODERS["llama-asymmetric-bf16"]
    check(nibble, seeded(shape, **form), 1, [638, 1, 1, 1, 1], batch_invariant=invariant)


@pytest.mark.parametrize(("batch", "count"), [(1, 4), (1, 7), (2, 3)])
def test_several_tokens_of_a_sequence_have_the_chains_bits(nibble, seeded, batch, count):
    shape, form = DECODERS["llama-asymmetric-bf16"]
    # They lie across the end of a tile of keys.
    check(nibble, seeded(shape, **form), batch, [count, 126 - count, count, count, 250, count])


@pytest.mark.parametrize("style", [Style.GROWING_MASK, Style.PLAIN])
def test_every_calling_style_takes_it(nibble, seeded, style):
    shape, form = DECODERS["llama-asymmetric-bf16"]
    check(nibble, seeded(shape, **form), 1, [12, 1, 1, 1, 1], style)


def test_a_session_that_goes_from_cache_to_cache_has_the_chains_bits(nibble, tiny):
    """Each plan's table is then the last one's, with other numbers."""
    sessions = [nibble.open(tiny), nibble.open(tiny, persistent=0)]
    for capacity in 5, 9, 6:
        runs = (Generation(session, tiny, Style.FIXED, capacity=capacity) for session in sessions)
        assert_same_bits(*(run.feed(tokens(1, 4), [1] * 4) for run in runs), f"logits with a cache of {capacity}")
    assert sessions[0].stats["persistent_steps"] == 12


@pytest.mark.parametrize("batch", [1, 3])
def test_a_hybrid_has_the_chains_bits(nibble, seeded, batch):
    check(nibble, seeded(replace(SHAPES["tiny-hybrid"], context=1024)), batch, [1, 9, 1, 1])


@pytest.mark.parametrize("name", ["qwen35-int4-fp16", "qwen35-int4-fp16-gdn"])
def test_a_hybrids_export_has_the_chains_bits(nibble, export, name):
    check(nibble, export(name), 1, [1, 9, 1, 1])


@pytest.mark.parametrize("name", ["tiny-moe", slow("tiny-gpt-oss"), "tiny-hybrid-moe"])
def test_experts_have_the_chains_bits(nibble, seeded, name):
    check(nibble, seeded(replace(SHAPES[name], context=1024)), 1, [1, 9, 1, 1])


def test_mxfp4_experts_have_the_chains_bits(nibble, seeded):
    shape = replace(SHAPES["tiny-gpt-oss"], context=1024)
    check(nibble, seeded(shape, experts="mxfp4", dense_router=True, bf16=True), 1, [1, 9, 1, 1])


@pytest.mark.parametrize("form", [{}, slow({"dense_router": True})], ids=["int4", "dense_router"])
def test_a_shared_expert_that_is_done_before_the_routing_has_the_chains_bits(nibble, seeded, form):
    """That takes at most two of its tiles a block, and the emulator has four blocks."""
    check(nibble, seeded(replace(SHAPES["tiny-hybrid-moe"], ffn=64, context=1024), **form), 1, [1, 9, 1, 1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptoss-int4-bf16", "gptoss-int4-fp16-mxfp4", "qwen35wide-int4-fp16"])
def test_an_export_with_experts_has_the_chains_bits(nibble, export, name):
    check(nibble, export(name), 1, [1, 17, 1, 1])


@pytest.mark.slow
def test_a_shared_expert_beside_a_front_has_the_chains_bits(nibble, seeded):
    """On a GPU its tiles come early, and on the emulator they are dealt with the others."""
    shape = replace(SHAPES["tiny-hybrid-moe"], hidden=288, ffn=544, experts=(8, 8), context=1024)
    check(nibble, seeded(shape, experts="plain"), 1, [1, 1])


@pytest.mark.slow
def test_early_tiles_of_experts_in_a_format_of_their_own_have_the_chains_bits(nibble, seeded, tmp_path):
    def drop_the_shared_experts_zero_points(model):
        for node in model.graph.node:
            if node.op_type == "MatMulNBits" and ".shared_expert." in node.input[1]:
                del node.input[3]

    source = seeded(replace(SHAPES["tiny-hybrid-moe"], ffn=64, context=1024), asymmetric=True)
    edit_graph(source, tmp_path / "model", drop_the_shared_experts_zero_points)
    check(nibble, tmp_path / "model", 1, [1, 9, 1, 1])


@pytest.fixture(scope="module")
def packed(cli, tmp_path_factory):
    """`packed(folder, *flags)` is a copy with a compressed cache."""

    @functools.cache
    def convert(folder, *flags):
        out = tmp_path_factory.mktemp("packed") / "model"
        cli.run("convert", folder, out, *flags)
        return out

    return convert


@pytest.mark.parametrize(("flags", "batch"), [(MIXED, 1), (RECENT, 1), slow(RECENT, 3), slow(MIXED, 8)], ids=str)
def test_a_packed_cache_has_the_chains_bits(nibble, tiny, packed, flags, batch):
    # In the end several blocks share a head's keys.
    check(nibble, packed(tiny, *flags), batch, [1, 1, 30, 1, 1] + [734, 1, 1] * (batch == 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "options"),
    [
        ("qwen3", ("--kv", "turbo3", "--recent", 128), {}),
        ("qwen2-separate-qkv", ("--keys", "q8", "--values", "turbo2", "--recent", 22), {"batch_invariant": 1}),
        ("llama-asymmetric-bf16", ("--kv", "q8"), {}),
    ],
    ids=["qwen3", "qwen2", "llama"],
)
def test_other_packed_caches_have_the_chains_bits(nibble, seeded, packed, name, flags, options):
    shape, form = DECODERS[name]
    check(nibble, packed(seeded(shape, **form), *flags), 1, [1, 130, 1, 1, 1], **options)


@pytest.mark.slow
def test_a_hybrids_packed_cache_has_the_chains_bits(nibble, export, packed):
    check(nibble, packed(export("qwen35-int4-fp16"), *RECENT), 1, [1, 30, 1, 1])


def test_several_tokens_on_a_packed_cache_stay_on_the_chain(nibble, tiny, packed):
    session, _, _ = logits(nibble, packed(tiny, *MIXED), 1, [4])
    [reason] = session.stats["chain_reasons"]
    assert "is no phase" in reason


@pytest.mark.parametrize("flags", [(), RECENT], ids=["floats", "packed"])
@pytest.mark.parametrize("fault", ["token", "length"])
def test_a_bad_step_leaves_the_cache_alone(nibble, tiny, packed, fault, flags):
    folder = packed(tiny, *flags) if flags else tiny
    session = nibble.open(folder)
    generation = Generation(session, folder, Style.GROWING_MASK, capacity=16)
    generation.step(tokens(1, 12))
    before = generation.past()
    with pytest.raises(REFUSED, match="9999" if fault == "token" else "is 0"):
        generation.step(np.array([[9999]])) if fault == "token" else generation.step(
            tokens(1, 1), lengths=[0], width=13
        )
    assert {name: rows.tobytes() for name, rows in generation.past().items()} == {
        name: rows.tobytes() for name, rows in before.items()
    }
    assert np.isfinite(generation.step(tokens(1, 1))).all()
    assert session.stats["persistent_steps"] == 2
