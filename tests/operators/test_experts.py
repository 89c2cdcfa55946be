"""MoE and QMoE against a float64 model: every form, every kernel, uneven routing, and the forms that are refused."""

from dataclasses import replace

import numpy as np
import pytest

from support.case import node
from support.compare import TOLERANCE, assert_close, assert_same_bits
from support.expert_forms import ACTIVATION_SCALES, FORMS, SPARSE_MIXER, with_activation_scale
from support.experts import fp4_mixture, mixture
from support.marks import slow
from support.prepacked import from_codes, prepack
from support.provider import REFUSED, open_on_cpu
from support.values import FP16, FP32, normal

# Those whose kernels differ by more than a formula.
DECODED = ["int4", "int4_zero_points", "int8", "int2", "gpt_oss", "relu", "mxfp4", "nvfp4", "float", "int4_bf16"]
ONE_TOKEN, BATCH = {"up_pf", "down_pf"}, {"batch_up", "batch_down", "combine"}
GROUPED, GENERAL = {"route", "gemm", "combine"}, {"route", "general", "combine"}


def kernels(session):
    """The expert kernels that ran, without their weights' format."""
    return {name.partition("experts_")[2].removesuffix("_wgmma") for name in session.kernels() if "experts_" in name}


@pytest.mark.parametrize("name", [name if name in DECODED[:2] else slow(name) for name in FORMS])
def test_form(each_arch, name):
    general = name == "narrow" or FORMS[name]().dtype == FP32
    assert kernels(FORMS[name]().case(2, 4).check(each_arch)) == (GENERAL if general else BATCH)


@pytest.mark.parametrize("name", [DECODED[0], *map(slow, DECODED[1:])])
def test_one_token(each_arch, name):
    assert kernels(FORMS[name]().case(1, 1).check(each_arch)) == ONE_TOKEN


@pytest.mark.parametrize("name", [DECODED[0], *map(slow, DECODED[1:])])
def test_many_tokens(each_arch, name):
    assert kernels(FORMS[name]().case(5, 13).check(each_arch)) == GROUPED


@pytest.mark.parametrize("name", ["int4", "int4_zero_points", "gpt_oss", "float", "float_gelu"])
def test_the_model_agrees_with_the_cpu_provider(name):
    case = FORMS[name]().case(2, 5)
    case.check_on(open_on_cpu(case.model()))


@pytest.mark.parametrize(("hidden", "inner"), [(1056, 544), (2880, 96)])
@pytest.mark.parametrize("tokens", [1, 3])
def test_widths_of_several_slices_and_a_ragged_end(each_arch, hidden, inner, tokens):
    mixture(count=4, hidden=hidden, inner=inner, k=3, extras=("bias",)).case(tokens).check(each_arch)


@pytest.mark.parametrize("tokens", [1, 10])
@pytest.mark.parametrize("normalised", [0, 1])
def test_given_weights(each_arch, tokens, normalised):
    mixture(normalize_routing_weights=normalised).case(tokens, given_weights=True).check(each_arch)


@pytest.mark.parametrize("tokens", [1, 10])
def test_a_tie_goes_to_the_lower_index(each_arch, tokens):
    scores = np.zeros((tokens, 8))
    scores[:, ::3], scores[1::2, 5] = -0.0, 1
    mixture().case(tokens, router_probs=scores).check(each_arch)


@pytest.mark.parametrize("tokens", [1, 10])
def test_sparse_mixer(each_arch, tokens):
    """The scores are a hundredth apart, so two neighbours count in each winner's softmax."""
    scores = np.random.default_rng(0).permuted(np.tile(4 - np.arange(8) / 32, (tokens, 1)), axis=1)
    SPARSE_MIXER().case(tokens, router_probs=scores).check(each_arch)


@pytest.mark.parametrize("tokens", [1, 32, 40, 65, slow(600)])
@pytest.mark.parametrize("routing", ["even", "all on two experts", "one hot expert"])
def test_routing(each_arch, tokens, routing):
    scores = normal(np.random.default_rng(2), FP32, tokens, 8)
    scores[:, {"even": [], "all on two experts": [2, 7], "one hot expert": [3]}[routing]] += 9
    mixture().case(tokens, router_probs=scores).check(each_arch)


@pytest.mark.parametrize(("hidden", "inner"), [(1504, 32), slow(32, 1504)])
@pytest.mark.parametrize("tokens", [8, 29, 32])
def test_rows_that_do_not_fit_shared_memory_at_once(each_arch, hidden, inner, tokens):
    """Experts get all tokens, a half, a quarter and so on, so blocks need several passes, windows and every width."""
    scores = normal(np.random.default_rng(2), FP32, tokens, 96)
    for expert, step in enumerate([2, 1, 4, 8]):
        scores[::step, 2 * expert] += 9
    case = mixture(count=96, hidden=hidden, inner=inner, k=4, extras=("bias",)).case(tokens, router_probs=scores)
    assert kernels(case.check(each_arch)) == BATCH | ({"route"} if tokens > 16 else set())


def test_wide_rows_of_few_experts_are_grouped(each_arch):
    assert kernels(mixture(hidden=2880, inner=32, k=4).case(32).check(each_arch)) == GROUPED


@pytest.mark.parametrize("tokens", [1, 7, slow(32), 70])
def test_many_experts(each_arch, tokens):
    mixture(count=130, hidden=32, inner=32, k=9).case(tokens).check(each_arch)


def test_no_tokens(nibble):
    case = mixture().case(3)
    feeds = {name: array[:0] for name, array in case.feeds.items()}
    assert nibble.open(case.model()).run(feeds)["Y"].shape == (0, 128)


def test_one_recorded_graph_serves_every_routing(each_arch):
    form, rng = mixture(), np.random.default_rng(3)
    for tokens in (1, 6):
        session = each_arch.open(form.case(tokens).model())
        for _ in range(5):
            form.case(tokens, router_probs=rng.standard_normal((tokens, 8))).check_on(session)
        assert session.stats["replays"] >= 3


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_token_of_nan_spoils_only_itself(each_arch, tokens):
    case = mixture().case(tokens)
    case.feeds["router_probs"][0], case.feeds["input"][0] = np.nan, np.nan
    y = each_arch.open(case.model()).run(case.feeds)["Y"]
    assert np.isnan(y[0]).all()
    assert_close(y[1:], case.expected["Y"][1:], TOLERANCE[FP16])


def test_a_tokens_bits_do_not_depend_on_its_batch(each_arch):
    case = mixture(hidden=512).case(70)
    session = each_arch.open(case.model(), batch_invariant=1)
    whole = case.check_on(session)["Y"]
    for rows in (slice(0, 1), slice(69, 70), slice(3, 11), slice(30, 62), slice(5, 69)):
        assert_same_bits(session.run({name: array[rows] for name, array in case.feeds.items()})["Y"], whole[rows])
    assert kernels(session) == ONE_TOKEN | BATCH | GROUPED


@pytest.mark.parametrize("residual", [(1, 128), (4, 128), (2, 4, 128)])
def test_residual(each_arch, residual):
    form = mixture()
    case, skip = form.case(residual[-2]), normal(np.random.default_rng(4), FP16, *residual)
    nodes = [form.node(output="mixed"), node("Add", ["skip", "mixed"], name="add")]
    case = replace(case, nodes=nodes, feeds=case.feeds | {"skip": skip}, expected={"Y": case.expected["Y"] + skip})
    fused, separate = case.check(each_arch), case.check(each_arch, fusion=0)
    assert_same_bits(fused.run(case.feeds)["Y"], separate.run(case.feeds)["Y"])
    assert (fused.launches() < separate.launches()) == (len(residual) == 2)


def test_mxfp4_scales_far_apart(each_arch):
    """No 16-bit scale could hold these, but an expert's own lie together."""
    form = fp4_mixture("fp4")
    shift = np.arange(-80, 80, 20)
    scales = (form.constants["fc1_scales"].view(np.uint8) + shift[:, None, None]).astype(np.uint8)
    overall = (form.constants["fc1_global_scale"] * 2.0**-shift).astype(FP32)
    form.edited(fc1_scales=scales.view(form.constants["fc1_scales"].dtype), fc1_global_scale=overall).case(10).check(
        each_arch
    )


def undeclared_rows(prepacked):
    """One scale a row, plain shapes and no attribute, as onnxruntime-genai up to 0.14 wrote both byte orders."""
    form, rng = mixture(block=0).without("weights_prepacked"), np.random.default_rng(5)
    for name in ("fc1_weights", "fc2_weights"):
        count, rows, size = form.constants[name].shape
        weights = rng.standard_normal((count, rows, 2 * size))
        codes = np.rint(8 + 7 * weights / np.abs(weights).max(-1, keepdims=True)).astype(np.uint8)
        form = form.edited(
            **{name: prepack(codes, 4).reshape(count, rows, size) if prepacked else from_codes(codes, 4)}
        )
    return replace(form, prepacked=prepacked)


@pytest.mark.parametrize("prepacked", [False, True])
def test_the_contents_tell_the_byte_order(nibble, prepacked):
    undeclared_rows(prepacked).case(10).check(nibble)


def test_plain_shapes_with_blocks_are_plain(nibble):
    mixture().without("weights_prepacked").case(10).check(nibble)


def test_the_option_overrides_the_guess_but_not_the_attribute(nibble):
    undeclared = mixture().without("weights_prepacked")
    replace(undeclared, prepacked=True).case(10).check(nibble, expert_layout="prepacked")
    mixture().case(10).check(nibble, expert_layout="prepacked")


SQUARE = {"inner": 128, "activation_type": "silu", "swiglu_fusion": 0}


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda: mixture(**SQUARE).without("weights_prepacked"), "Set the option expert_layout"),
        (lambda: mixture(extras=("prepacked",), quant_type="fp8"), 'quant_type "fp8" is not supported'),
        (lambda: mixture(extras=("prepacked",), k=9), "k is 9; it must be from 1 to the 8 experts"),
        (lambda: mixture(extras=("prepacked",), swiglu_fusion=3), "swiglu_fusion is 3"),
        (
            lambda: mixture(extras=("prepacked",)).edited(fc2_bias=np.zeros((8, 5), FP16)),
            r"fc2_experts_bias has shape \[8, 5\]",
        ),
        (
            lambda: mixture(hidden=96, weights_prepacked=1).without("weights_prepacked"),
            "96 inputs.*cannot be prepacked",
        ),
    ],
)
def test_a_form_that_the_cpu_provider_would_misread_stops_the_load(nibble, form, message):
    form = form()
    feeds = {"input": np.zeros((1, form.hidden), FP16), "router_probs": np.zeros((1, 8), FP16)}
    case = replace(mixture().case(1), nodes=[form.node()], constants=form.constants, feeds=feeds)
    with pytest.raises(REFUSED, match=message):
        nibble.open(case.model(), cpu_fallback=True, expert_layout="prepacked" if form.hidden == 96 else "auto")


@pytest.mark.parametrize("slot", ACTIVATION_SCALES)
def test_activation_scales_are_refused(nibble, slot):
    case, dtype = mixture(extras=("prepacked",)).case(1), FP32 if slot < 19 else FP16
    constants = case.constants | {"activation_scale": np.ones(1, dtype)}
    with pytest.raises(REFUSED, match=f"input {slot} is not supported"):
        nibble.open(replace(case, nodes=[with_activation_scale(slot)], constants=constants).model(), cpu_fallback=True)


def test_a_plain_form_beyond_the_limits_is_left_to_the_cpu_provider(nibble):
    case = mixture(None, count=40, hidden=16, inner=16, dtype=FP32, k=32).case(3)
    session = case.check(nibble, cpu_fallback=True)
    assert session.stats["declined"] == {"MoE": {"k is 32, and the limit is 31": 1}}


def test_scores_of_other_tokens_are_refused(nibble):
    case = mixture().case(4)
    with pytest.raises(REFUSED, match=r"router_probs has shape \[3, 8\], but 4 tokens need \[4, 8\]"):
        nibble.open(case.model()).run(case.feeds | {"router_probs": case.feeds["router_probs"][:3]})
