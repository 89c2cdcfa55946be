"""`activations=int8`, against a float64 product of the values that its documented roundings give."""

import numpy as np
import pytest

from support.case import node
from support.compare import assert_same_bits
from support.matmul import matmul_nbits, quantised
from support.values import BF16, FP16, normal

INT8 = {"activations": "int8"}
TOKENS = 257


def rounded_inputs(x):
    """Under a scale for each 128 channels of a token."""
    groups = np.pad(x.astype(np.float32), [(0, 0), (0, -x.shape[1] % 128)]).reshape(len(x), -1, 128)
    largest = np.abs(groups).max(-1, keepdims=True)
    codes = np.rint(groups.astype(np.float64) * (np.float32(127) / np.where(largest > 0, largest, 1)))
    return (codes * largest / 127).reshape(len(x), -1)[:, : x.shape[1]]


def rounded_weights(weight):
    """Under a scale a row, which the widest range of any of its blocks sets."""
    scales = weight.scales.astype(np.float32)
    largest = (np.abs(scales) * np.maximum(weight.points, 15 - weight.points).astype(np.float32)).max(1, keepdims=True)
    ratios = (scales * (np.float32(127) / np.where(largest > 0, largest, 1))).astype(np.float16).astype(np.float64)
    centred = weight.codes[:, : weight.k] - weight.points[:, weight.groups]
    return np.rint(centred * ratios[:, weight.groups]) * largest / 127


def product(tokens, weight, bias=False):
    """Tokens and groups of channels differ in size, so a scale that is taken from the wrong place shows."""
    rng = np.random.default_rng(3)
    sizes = np.exp2(rng.uniform(-3, 3, (tokens, -(-weight.k // 128)))).repeat(128, 1)[:, : weight.k]
    x = (rng.standard_normal((tokens, weight.k)) * sizes).astype(weight.scales.dtype)
    x[2] = 0
    case = matmul_nbits(x, weight, bias=bias)
    case.expected["Y"] = rounded_inputs(x) @ rounded_weights(weight).T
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
        assert np.linalg.norm(got - case.expected["Y"]) < np.linalg.norm(got - unrounded) / 10


def test_a_token_has_the_same_bits_in_any_large_step_and_on_the_portable_kernel(nibble):
    case = product(700, quantised(896, 272))
    whole = nibble.open(case.model(), **INT8).run(case.feeds)["Y"]
    for options in ({}, {"arch": "sm_80"}):
        part = nibble.open(case.model(), **INT8, **options).run({"A": case.feeds["A"][5:305]})["Y"]
        assert_same_bits(part, whole[5:305])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_row_and_no_other(each_arch, value):
    case = product(TOKENS, quantised(200, 48))
    case.feeds["A"][1, 150], case.expected["Y"][1] = value, np.nan
    assert not np.isfinite(case.check_on(each_arch.open(case.model(), **INT8))["Y"][1]).any()


def test_fusion_changes_no_bits(each_arch):
    """A norm, a gate, and a product with a residual."""
    rng, k, hidden = np.random.default_rng(4), 264, 144
    case = matmul_nbits((TOKENS,), quantised(k, k))
    case.constants = {"gain": normal(rng, FP16, k, mean=1, std=0.3)}

    def multiply(x, y, weight):
        case.constants |= {f"{y}_{name}": array for name, array in weight.constants().items()}
        sizes = {"K": weight.k, "N": len(weight.codes), "bits": 4, "block_size": 32}
        return node("MatMulNBits", [x, f"{y}_B", f"{y}_scales"], [y], name=y, **sizes)

    up = quantised(k, hidden)
    up.scales = up.scales[::-1] * FP16.type(3)
    case.nodes = [
        node("SimplifiedLayerNormalization", ["A", "gain"], ["normalized"], name="norm", epsilon=1e-6),
        multiply("normalized", "gate", quantised(k, hidden)),
        multiply("normalized", "up", up),
        node("Sigmoid", ["gate"], ["sigmoid"], name="sigmoid"),
        node("Mul", ["gate", "sigmoid"], ["active"], name="active"),
        node("Mul", ["active", "up"], ["hidden"], name="hidden"),
        multiply("hidden", "down", quantised(hidden, k)),
        node("Add", ["down", "A"], name="add"),
    ]
    fused, separate = (each_arch.open(case.model(), **INT8, fusion=fusion) for fusion in (1, 0))
    got = fused.run(case.feeds)["Y"]
    assert np.isfinite(got).all()
    assert_same_bits(got, separate.run(case.feeds)["Y"])
    assert fused.kernels() - fused.kernels("int4_gemm_int8") == {"norm_quantize_int8", "quantize_int8"}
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
