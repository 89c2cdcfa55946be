"""MatMulNBits at 4 bits, against float64."""

import numpy as np
import pytest

from support.compare import assert_same_bits
from support.matmul import feed_forward, matmul_nbits, quantised
from support.values import BF16, FP16

TOKENS = [1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257]
GEMV = "int4_gemv_splitk_pf"


def assert_kernel_for(tokens, session):
    kernels = session.kernels("int4_gem")
    assert kernels
    if tokens <= 8:
        assert kernels == {GEMV}
    elif tokens > 64:
        assert all(name.startswith("int4_gemm") for name in kernels)


def check(provider, tokens, weight, **options):
    assert_kernel_for(tokens, matmul_nbits((1, tokens), weight, **options).check(provider))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("dtype", "zero_points"), [(FP16, "none"), (BF16, "packed")], ids=str)
def test_token_counts(each_arch, tokens, dtype, zero_points):
    check(each_arch, tokens, quantised(1184, 200, dtype, zero_points=zero_points))


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [0, 1])
@pytest.mark.parametrize(("dtype", "zero_points"), [(FP16, "none"), (BF16, "packed")], ids=str)
def test_the_widest_tiles(each_arch, dtype, zero_points, invariant):
    """Each count of tokens fills 128 multiprocessors once with Hopper's widest tile for that order of summation."""
    provider, tokens = each_arch.with_options(batch_invariant=invariant), 760 if invariant else 1000
    check(provider, tokens, quantised(1184, 4096, dtype, zero_points=zero_points), columns=512)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "rows"), [(FP16, 8200), (BF16, 8200), (FP16, 8198)], ids=str)
def test_several_wide_tiles_a_block(nibble, dtype, rows):
    """On Hopper, rows that end in a whole vector go through shared memory. The last band of tokens is short."""
    check(nibble, 3000, quantised(1184, rows, dtype), bias=True, columns=512)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [150, 250])
@pytest.mark.parametrize(("k", "n"), [(12288, 4096), (1184, 24576)])
def test_a_large_batch_at_a_models_widths(nibble, k, n, tokens):
    """On Hopper, one tile may hold all these tokens."""
    check(nibble, tokens, quantised(k, n), bias=True, columns=512)


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [0, 1])
def test_wide_tiles_with_a_gate_and_a_residual_have_the_bits_of_the_portable_kernel(nibble, invariant):
    case, provider = feed_forward(3000, 4088, 4092), nibble.with_options(batch_invariant=invariant)
    own, portable = provider.open(case.model()), provider.open(case.model(), arch="sm_80")
    got = own.run(case.feeds)["Y"]
    assert np.isfinite(got).all()
    assert_same_bits(got, portable.run(case.feeds)["Y"])
    assert_kernel_for(3000, own)


@pytest.mark.parametrize("tokens", [1, 100])
@pytest.mark.parametrize(
    ("block", "dtype", "zero_points"),
    [
        (16, FP16, "packed"),
        (16, BF16, "none"),
        (32, FP16, "packed"),
        (32, BF16, "none"),
        (64, FP16, "none"),
        (64, BF16, "packed"),
        (128, FP16, "packed"),
        (128, BF16, "none"),
        (256, FP16, "none"),
        (256, BF16, "packed"),
    ],
    ids=str,
)
def test_blocks(each_arch, tokens, block, dtype, zero_points):
    """An odd number of blocks leaves a spare nibble in each row of zero points, and the last block is partial."""
    for k in (1280, 1280 + block - 8):
        check(each_arch, tokens, quantised(k, 72, dtype, block=block, zero_points=zero_points))


@pytest.mark.parametrize("tokens", [3, 100])
@pytest.mark.parametrize(
    ("k", "n"), [(1, 40), (16, 1), (77, 33), (127, 15), (128, 16), (129, 17), (1023, 127), (1025, 129), (4304, 24)]
)
def test_odd_sizes(each_arch, tokens, k, n):
    check(each_arch, tokens, quantised(k, n, zero_points="packed"))


@pytest.mark.parametrize("tokens", [1, 20, 100])
@pytest.mark.parametrize(("dtype", "zero_points"), [(FP16, "none"), (BF16, "packed")], ids=str)
def test_bias(each_arch, tokens, dtype, zero_points):
    check(each_arch, tokens, quantised(320, 137, dtype, zero_points=zero_points), bias=True)


@pytest.mark.parametrize("lead", [(), (5,), (2, 3), (2, 1, 2, 2)], ids=str)
def test_input_of_any_rank(each_arch, lead):
    assert matmul_nbits(lead, quantised(256, 48)).check(each_arch).kernels("int4_gem") == {GEMV}


def test_flat_scales_and_zero_points(each_arch):
    case = matmul_nbits((2,), quantised(96, 48, zero_points="packed"))
    for name in ("scales", "zero"):
        case.constants[name] = case.constants[name].ravel()
    case.check(each_arch)


def test_accuracy_level_does_not_lower_the_precision(each_arch):
    check(each_arch, 2, quantised(1024, 64), accuracy_level=4)


@pytest.mark.parametrize("tokens", [2, 100])
def test_a_row_that_is_not_finite_spoils_no_other(each_arch, tokens):
    """K ends inside a tile, so what follows a row in memory is the start of the next."""
    case = matmul_nbits((tokens,), quantised(200, 48))
    case.feeds["A"][1], case.expected["Y"][1] = np.nan, np.nan
    assert np.isnan(case.check_on(each_arch.open(case.model()))["Y"][1]).all()


@pytest.mark.parametrize("n", [24, 8200], ids=["narrow", "wide"])
@pytest.mark.parametrize("zero_points", ["none", "packed"])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_prefetch_graphs_and_repetition_change_no_bits(each_arch, dtype, zero_points, n):
    case = matmul_nbits((1, 1), quantised(1152, n, dtype, zero_points=zero_points), columns=512)
    results = []
    for options, kernel in [({}, GEMV), ({"prefetch": 0}, "int4_gemv_splitk"), ({"graphs": 0}, GEMV)]:
        session = each_arch.open(case.model(), **options)
        results += [case.check_on(session)["Y"] for _ in range(4)]
        assert session.kernels("int4_gem") == {kernel}
        assert (session.stats["replays"] > 0) == ("graphs" not in options)
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("n", [24, 8200], ids=["narrow", "wide"])
@pytest.mark.parametrize("prefetch", [0, 1])
def test_k_is_really_split(each_arch, prefetch, n):
    """Only sums that start afresh in each slice of 128 can give this answer.

    The first product is 2^26, whose fp32 neighbours are 8 apart, and the last cancels it. Every step of 16 in the
    second slice adds 1, which a single running sum would lose each time. Summed on their own they make 8, and stay.
    """
    weight = quantised(1024, n)
    weight.codes[:], weight.scales[:] = 9, 1
    weight.scales[:, [0, -1]] = 2**13
    a = np.zeros((1, 1024), FP16)
    a[0, 0], a[0, 128:256:16], a[0, -1] = 2**13, 1, -(2**13)
    case = matmul_nbits(a, weight, columns=8)
    assert (each_arch.open(case.model(), prefetch=prefetch).run(case.feeds)["Y"] == 8).all()
