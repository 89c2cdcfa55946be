"""`activations=int8`, against a float64 product of the values that its documented roundings give."""

import numpy as np
import pytest

from support.compare import assert_same_bits
from support.matmul import feed_forward, matmul_nbits, quantised
from support.values import BF16, FP16, normal

INT8 = {"activations": "int8"}
TOKENS = 257
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)])
SIGNS = np.tile(np.outer([1, 1, 1, -1], [1, 1, 1, -1]).ravel(), 8)


def turned_and_rounded(rows):
    """Each 128 channels are turned, and each row is rounded under one scale."""
    units = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 128)]).reshape(len(rows), -1, 128)
    turned = (units * SIGNS @ HADAMARD).reshape(len(rows), -1)
    largest = np.abs(turned).max(1, keepdims=True).astype(np.float32)
    return np.rint(turned * (np.float32(127) / np.where(largest > 0, largest, 1))) * largest / 127


def with_few_bits(values, bits):
    """Sums of such values are exact in fp32, so that no code can differ from the reference's."""
    fractions, exponents = np.frexp(values.astype(np.float64))
    return np.ldexp(np.rint(np.ldexp(fractions, bits)), exponents - bits).astype(values.dtype)


def product(tokens, weight, bias=False):
    """Tokens differ in size, so a scale that is taken from the wrong place shows. Some have a dominant channel."""
    rng = np.random.default_rng(3)
    weight.scales[:] = with_few_bits(weight.scales, 4)
    x = np.rint(rng.standard_normal((tokens, weight.k)) * 30)
    dominated = np.r_[4:130:3, tokens - 1] % tokens
    x[dominated, rng.integers(weight.k, size=len(dominated))] = rng.choice([-4096, 3072], len(dominated))
    x[2], x[4 % tokens, 1:] = 0, 0
    x = (x * np.exp2(rng.integers(-9, -3, (tokens, 1)))).astype(weight.scales.dtype)
    case = matmul_nbits(x, weight, bias=bias)

    x = x.astype(np.float64)
    dominant = np.where(x**2 > (x**2).sum(1, keepdims=True) / 2, x, 0)
    centred = weight.codes[:, : weight.k].astype(np.float64) - weight.points[:, weight.groups]
    matrix = centred * weight.scales.astype(np.float64)[:, weight.groups]
    case.expected["Y"] = turned_and_rounded(x - dominant) @ turned_and_rounded(matrix).T / 128 + dominant @ matrix.T
    case.expected["Y"] += case.constants["bias"].astype(np.float64) if bias else 0
    return case


def ran_in_8_bits(session):
    return bool(session.kernels("int4_gemm_int8"))


@pytest.mark.parametrize(
    ("tokens", "k", "n", "dtype", "block", "zero_points"),
    [
        (TOKENS, 896, 272, FP16, 32, "none"),
        (400, 77, 33, FP16, 16, "packed"),
        (300, 1400, 72, BF16, 256, "packed"),
        (TOKENS, 12800, 16, FP16, 128, "none"),
        pytest.param(1000, 1024, 4096, FP16, 32, "none", marks=pytest.mark.gpu),
        pytest.param(2100, 640, 4096, FP16, 32, "none", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_products(each_arch, tokens, k, n, dtype, block, zero_points):
    """The last two take Hopper's other tiles, and several pieces a block."""
    weight = quantised(k, n, dtype, block=block, zero_points=zero_points)
    weight.scales[1] = 0
    case = product(tokens, weight, bias=True)
    session = each_arch.open(case.model(), **INT8)
    got = case.check_on(session)["Y"].astype(np.float64)
    assert ran_in_8_bits(session)
    assert session.stats["options"]["activations"] == "int8"
    if dtype == FP16:
        unrounded = matmul_nbits(case.feeds["A"], weight, bias=True).expected["Y"]
        plain = slice(3, None, 3)  # a dominant channel's product would hide the rest
        assert np.linalg.norm((got - case.expected["Y"])[plain]) < np.linalg.norm((got - unrounded)[plain]) / 10


def test_a_token_has_the_same_bits_in_any_large_step_and_on_the_portable_kernel(nibble):
    case = product(700, quantised(896, 272))
    whole = nibble.open(case.model(), **INT8).run(case.feeds)["Y"]
    for options in ({}, {"arch": "sm_80"}):
        part = nibble.open(case.model(), **INT8, **options).run({"A": case.feeds["A"][5:305]})["Y"]
        assert_same_bits(part, whole[5:305])


def test_a_dominant_channel_costs_the_others_nothing(each_arch):
    """A weight of zero hides the channel from the outputs, so any trace of it is an error."""
    weight = quantised(512, 48)
    weight.codes[:, 200] = 8
    x = normal(np.random.default_rng(5), FP16, TOKENS, 512)
    x[:, 200] = 0
    session = each_arch.open(matmul_nbits(x, weight).model(), **INT8)
    without = session.run({"A": x})["Y"]
    x[::2, 200] = 30000
    assert_same_bits(session.run({"A": x})["Y"], without)
    exact = matmul_nbits(x, weight).expected["Y"]
    # Each operand's largest value is under 5 deviations, so its steps add under 5 / 127 / 12 ** 0.5 of noise.
    assert np.linalg.norm(without - exact) < 2**0.5 * 5 / 127 / 12**0.5 * np.linalg.norm(exact)


@pytest.mark.gpu
def test_many_pieces_with_a_gate_and_a_residual_have_the_bits_of_the_portable_kernel(nibble):
    case = feed_forward(3000, 4088, 4092)
    sessions = [nibble.open(case.model(), **INT8, **options) for options in ({}, {"arch": "sm_80"})]
    got, portable = (session.run(case.feeds)["Y"] for session in sessions)
    assert np.isfinite(got).all()
    assert_same_bits(got, portable)
    assert all(map(ran_in_8_bits, sessions))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_row_and_no_other(each_arch, value):
    case = product(TOKENS, quantised(200, 48))
    case.feeds["A"][1, 150], case.expected["Y"][1] = value, np.nan
    assert not np.isfinite(case.check_on(each_arch.open(case.model(), **INT8))["Y"][1]).any()


def test_fusion_changes_no_bits(each_arch):
    case = feed_forward(TOKENS, 264, 144)
    fused, separate = (each_arch.open(case.model(), **INT8, fusion=fusion) for fusion in (1, 0))
    got = fused.run(case.feeds)["Y"]
    assert np.isfinite(got).all()
    assert_same_bits(got, separate.run(case.feeds)["Y"])
    assert fused.kernels() - fused.kernels("int4_gemm_int8") == {
        "norm_quantize_int8",
        "quantize_int8",
        "int4_weights_int8",
    }
    assert ran_in_8_bits(separate)
    assert "rms_norm" in separate.kernels()


@pytest.mark.parametrize(
    ("tokens", "n", "bits"), [(TOKENS - 1, 48, 4), (TOKENS, 48, 8), (TOKENS, 32000, 4)], ids=["small", "int8", "head"]
)
def test_other_products_keep_their_bits(nibble, tokens, n, bits):
    case = matmul_nbits((tokens,), quantised(32, n, bits=bits), columns=8)
    session = nibble.open(case.model(), **INT8)
    assert_same_bits(session.run(case.feeds)["Y"], nibble.open(case.model()).run(case.feeds)["Y"])
    assert not ran_in_8_bits(session)


@pytest.mark.parametrize(
    ("options", "message"),
    [(INT8 | {"batch_invariant": 1}, "excludes activations=int8"), ({"activations": "fp8"}, "native and int8")],
)
def test_refusals(nibble, options, message):
    with pytest.raises(Exception, match=message):
        nibble.open(product(3, quantised(32, 16)).model(), **options)
