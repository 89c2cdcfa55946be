"""GroupQueryAttention against float64. Cache rows that are not in use always hold NaN."""

from dataclasses import replace

import numpy as np
import pytest

from support.attention import CACHES, Attention, check_in_place
from support.compare import TOLERANCE, assert_close, assert_same_bits
from support.provider import Bound
from support.values import BF16, FP16

LLAMA = Attention(packed=True, rotary=64, table_rows=4352)
QWEN3 = Attention(BF16, size=128, rotary=128, norm=True, table_rows=4352)
BOTH = pytest.mark.parametrize("attention", [LLAMA, QWEN3], ids=["llama", "qwen3-bf16"])
LENGTHS = [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257, 383, 384, 385, 511, 512, 513, 2049, 4100]


def check(provider, attention, lengths, new, **options):
    """The step with a cache that grows, and in place in one with room to spare. Returns the kernels that ran."""
    growing = attention.step(lengths, new, **options)
    session = growing.check(provider)
    check_in_place(attention.step(lengths, new, capacity=max(lengths) + 37, **options), session)
    return session.kernels("attention_")


def is_prefill(kernels):
    return any(name.startswith("attention_prefill") for name in kernels)


def check_decode_and_prefill(provider, attention):
    assert "attention_decode" in check(provider, attention, [150, 3], 1)
    assert is_prefill(check(provider, attention, [150], 70))


@BOTH
@pytest.mark.parametrize("length", LENGTHS)
def test_decode(each_arch, attention, length):
    assert "attention_decode" in check(each_arch, attention, [length], 1)


@pytest.mark.parametrize("chunks", [16, 17, 18, 34, 35])
def test_rounds_of_the_merge(each_arch, chunks):
    """A round merges 17 chunks. Under batch_invariant a chunk has 512 keys, whatever the GPU."""
    provider, attention = each_arch.with_options(batch_invariant=1), replace(LLAMA, table_rows=18000)
    assert "attention_decode" in check(provider, attention, [512 * chunks - 100], 1)


@BOTH
@pytest.mark.parametrize("past", [0, 190])
@pytest.mark.parametrize("new", [2, 4, 5, 16, 17, 64, 65, 129, 300])
def test_several_tokens(each_arch, attention, past, new):
    kernels = check(each_arch, attention, [past + new], new)
    assert is_prefill(kernels) or (new < 64 and "attention_decode" in kernels)


@pytest.mark.parametrize("new", [3, 70])
@pytest.mark.parametrize("length", [127, 128, 129, 255, 256, 257, 384, 385, 512, 513, 2049])
def test_chunk_that_ends_at_a_boundary(each_arch, new, length):
    assert check(each_arch, LLAMA, [length], new)


@BOTH
@pytest.mark.parametrize("lengths", [[3, 70, 1], [513, 1, 256, 64, 257], [*range(1, 331, 10)]], ids=len)
def test_ragged_decode(each_arch, attention, lengths):
    assert "attention_decode" in check(each_arch, attention, lengths, 1)


@BOTH
@pytest.mark.parametrize("lengths", [[2, 3, 1], [5, 19, 1], [64, 130, 1, 65]], ids=str)
def test_padded_prompt(each_arch, attention, lengths):
    assert check(each_arch, attention, lengths, max(lengths))


@pytest.mark.parametrize("new", [4, 70])
def test_several_tokens_onto_ragged_caches(each_arch, new):
    assert check(each_arch, LLAMA, [new + 200, new, new + 63], new)


@pytest.mark.parametrize("group", [1, 3, 4, 7, 8, 9, 16])
def test_groups(each_arch, group):
    check_decode_and_prefill(each_arch, replace(LLAMA, heads=2 * group))


@pytest.mark.parametrize("size", [64, 80, 96, 128, 256])
def test_head_sizes(each_arch, size):
    check_decode_and_prefill(each_arch, Attention(size=size, rotary=size, packed=size < 128))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "attention", [Attention(heads=24, kv_heads=4, size=256), Attention(BF16, size=256, window=100, softcap=5)], ids=str
)
def test_wide_heads_over_many_tiles(each_arch, attention):
    """On Hopper their queries pass through shared memory, which a block's tasks use in turn."""
    assert is_prefill(check(each_arch, attention, [900, 65, 641], 900, queries=96))
    assert is_prefill(check(each_arch, attention, [700], 129))


@pytest.mark.gpu
@BOTH
def test_runs_that_are_dealt_by_kv_head(nibble, attention):
    """On 132 multiprocessors, 22 of the 24 runs of 12 heads fill two rounds."""
    assert is_prefill(check(nibble, replace(attention, heads=12, kv_heads=3), [3100], 3000, queries=200))


@pytest.mark.gpu
@pytest.mark.parametrize("attention", [replace(LLAMA, norm=True), QWEN3], ids=["packed", "separate"])
def test_queries_get_the_same_bits_in_the_prefill_kernel(nibble, attention):
    """With fusion, Hopper's kernel normalises and rotates them itself."""
    case = attention.step([400, 290], 150, capacity=400, positions=np.arange(300).reshape(2, 150)[:, ::-1] * 7)
    fused, separate = (nibble.open(case.model(), fusion=fusion) for fusion in (1, 0))
    got = check_in_place(case, fused)["Y"]
    assert_same_bits(got, check_in_place(case, separate)["Y"])
    if not attention.packed:
        assert_same_bits(got, Bound(fused, case.feeds, CACHES | {"Y": "q"}).run()["Y"])
    assert is_prefill(fused.kernels())


@pytest.mark.parametrize(
    "attention",
    [Attention(), Attention(scale=0.3), Attention(norm=True, epsilon=0.25), replace(LLAMA, norm=True)],
    ids=["no rotary", "scale", "norm alone", "packed with norm"],
)
def test_attributes(each_arch, attention):
    check_decode_and_prefill(each_arch, attention)


@pytest.mark.parametrize(("length", "new"), [(70, 1), (70, 33), (33, 33), (1, 1)])
def test_total_length_is_only_a_bound(each_arch, length, new):
    case = LLAMA.step([length], new, capacity=600, total=600)
    check_in_place(case, case.check(each_arch))


def test_lengths_as_a_column_and_total_as_a_vector(each_arch):
    case = LLAMA.step([3, 70], 1)
    case.feeds["seqlens_k"], case.feeds["total"] = case.feeds["seqlens_k"][:, None], case.feeds["total"][None]
    case.check(each_arch)


def test_only_a_growing_cache_is_copied(each_arch):
    case = LLAMA.step([70], 1, capacity=96)
    session = each_arch.open(case.model())
    check_in_place(case, session)
    assert not session.kernels("attention_copy_past")
    case.check_on(session)
    assert session.kernels("attention_copy_past")


@pytest.mark.parametrize("new", [1, 70], ids=["decode", "prefill"])
@pytest.mark.parametrize("query", [20, 30000], ids=["large scores", "huge scores"])
def test_the_largest_numbers(each_arch, new, query):
    """Every value is the largest, so every output is, whatever the weights are."""
    case = Attention().step([70], new)
    for name in ("q", "k", "past_k"):
        case.feeds[name] = case.feeds[name].clip(-2, 2) * np.float16(query if name == "q" else 30000)
    for name in ("v", "past_v"):
        case.feeds[name] = np.full_like(case.feeds[name], 65504)
    got = each_arch.open(case.model()).run(case.feeds)["Y"]
    assert_close(got, np.full(got.shape, 65504.0), TOLERANCE[FP16])
