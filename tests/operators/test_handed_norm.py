"""The launch that adds a split product's slices, or mixes experts, also applies the next product's norm."""

from dataclasses import replace

import numpy as np
import pytest

from support.case import node
from support.compare import assert_same_bits
from support.experts import mixture
from support.matmul import matmul_nbits, quantised
from support.norm import rms
from support.values import BF16, FP16, normal

K, EPSILON = 4096, 1e-6


def two_products(tokens, width, dtype, extras):
    """`Y` is the first product, with a bias and a residual if there are `extras`, and `Z` the second."""
    return with_second_product(matmul_nbits((tokens,), quantised(K, width, dtype), bias=extras), dtype, extras)


def with_second_product(case, dtype, has_residual):
    (tokens, width), rng = case.expected["Y"].shape, np.random.default_rng(2)
    if has_residual:
        case.nodes[0].output[0] = "product"
        case.nodes.append(node("Add", ["product", "residual"], name="add"))
        case.feeds["residual"] = normal(rng, dtype, tokens, width)
        case.expected["Y"] += case.feeds["residual"].astype(np.float64)
    gain, second = normal(rng, dtype, width, mean=1, std=0.3), quantised(width, 16, dtype)
    case.constants |= {"gain": gain} | {f"second_{name}": array for name, array in second.constants().items()}
    sizes = {"K": width, "N": 16, "bits": 4, "block_size": 32}
    case.nodes += [
        node("SimplifiedLayerNormalization", ["Y", "gain"], ["normalized"], name="norm", epsilon=EPSILON),
        node("MatMulNBits", ["normalized", "second_B", "second_scales"], ["Z"], name="second", **sizes),
    ]
    case.expected["Z"] = rms(case.expected["Y"], gain, EPSILON) @ second.values().T
    return case


@pytest.mark.parametrize(
    ("tokens", "width", "dtype", "extras"),
    [
        (9, 8, FP16, False),
        (20, 248, FP16, True),
        (13, 120, BF16, True),
        pytest.param(9, 5128, FP16, True, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_it_gives_the_bits_of_the_two_launches(each_arch, tokens, width, dtype, extras):
    """The widest row has more chunks than a thread keeps. Only a GPU has the multiprocessors to split its product."""
    assert_bits_of_two_launches(each_arch, two_products(tokens, width, dtype, extras), "int4_sum_slices_norm")


@pytest.mark.parametrize(("tokens", "has_residual"), [(2, True), (20, False)])
def test_experts_give_the_bits_of_the_two_launches(each_arch, tokens, has_residual):
    case = with_second_product(mixture().case(tokens), FP16, has_residual)
    assert_bits_of_two_launches(each_arch, case, "experts_combine_norm")


def assert_bits_of_two_launches(each_arch, case, kernel):
    fused, separate = each_arch.open(case.model()), each_arch.open(case.model(), fusion=0)
    got, want = case.check_on(fused), separate.run(case.feeds)
    for name in want:
        assert_same_bits(got[name], want[name], name)
    assert fused.kernels() & {kernel, "rms_norm"} == {kernel}
    assert separate.kernels() & {kernel, "rms_norm"} == {"rms_norm"}


def test_the_second_product_keeps_its_norm_in_other_steps(each_arch):
    case = two_products(20, 248, FP16, extras=True)
    session = each_arch.open(case.model())
    few = {name: array[:3] for name, array in case.feeds.items()}
    before = session.run(few)
    assert "int4_sum_slices_norm" not in session.kernels()
    case.check_on(session)
    assert_same_bits(session.run(few)["Z"], before["Z"])
    assert_same_bits(before["Z"], each_arch.open(case.model(), fusion=0).run(few)["Z"])


def test_the_norm_may_be_an_output(each_arch):
    """As a model's hidden states are. The second product writes it in a step of few tokens, and else the first."""
    case = two_products(20, 248, FP16, extras=True)
    case.expected["normalized"] = rms(case.expected["Y"], case.constants["gain"], EPSILON)
    session = each_arch.open(case.model())
    for tokens in 3, 20, 3, 20:
        feeds, expected = ({name: array[:tokens] for name, array in own.items()} for own in (case.feeds, case.expected))
        replace(case, feeds=feeds, expected=expected).check_on(session)
    assert session.kernels() & {"int4_sum_slices_norm", "rms_norm", "copy"} == {"int4_sum_slices_norm"}


def test_rows_that_need_padding_take_a_norm_of_their_own(each_arch):
    assert "rms_norm" in two_products(9, 100, FP16, extras=False).check(each_arch).kernels()
