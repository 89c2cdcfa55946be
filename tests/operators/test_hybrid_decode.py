"""The fused kernels of a hybrid's decode step: against float64 models, and bit for bit against the separate nodes."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.parser import parse_node

from nibble_models.shapes import SHAPES
from support.case import Case, node
from support.compare import TOLERANCE, assert_close, assert_same_bits
from support.delta_layer import Layer
from support.generation import Generation, Style, tokens
from support.marks import slow
from support.matmul import matmul_nbits, quantised
from support.norm import rms
from support.provider import REFUSED, Bound
from support.values import BF16, FP16, download, normal

gpu = pytest.mark.gpu
STATES = {"recent": "earlier", "present": "past"}
SEPARATE = {"causal_convolution", "linear_attention", "linear_attention_fused", "gated_rms_norm", "lp_norm"}


def assert_right(case, outputs):
    """The layer rounds half a dozen times on the way."""
    assert_same_bits(outputs["recent"], case.expected["recent"])
    for name in ("Y", "present"):
        assert_close(outputs[name], case.expected[name], 3 * TOLERANCE[case.dtype], name)


def assert_same_outputs(got, want):
    for name, array in want.items():
        assert_same_bits(got[name], array, name)


def in_place(session, case):
    return Bound(session, case.feeds, STATES).run()


@pytest.mark.parametrize(
    ("layer", "batches"),
    [
        (Layer("chain"), [1, 4]),
        (Layer("net"), [3]),
        (Layer("loose"), [3]),
        slow(Layer("chain", BF16, key_heads=1, heads=1, taps=2, bias=False), [1, 9]),
        slow(Layer("net", BF16), [1]),
        slow(Layer("loose", BF16), [2]),
        *(pytest.param(Layer(form, FP16, 16, 48), [1, 8, 32], marks=gpu) for form in ("chain", "net", "loose")),
    ],
    ids=str,
)
def test_a_delta_layer_is_one_launch(each_arch, layer, batches):
    """The larger batches give a block several rounds, and part the heads that share a key."""
    model = layer.case(1).model()
    fused, apart = each_arch.open(model), each_arch.open(model, fusion=0)
    for case in map(layer.case, batches):
        want = apart.run(case.feeds)
        assert_right(case, want)
        assert_same_outputs(fused.run(case.feeds), want)
        assert_same_outputs(in_place(fused, case), want)
    assert fused.stats["kernels"]["delta_step"] == 2 * len(batches)
    # The loose form ends in a Reshape, and an output that is a view is copied.
    assert fused.kernels() - {"delta_step"} == ({"copy"} if layer.form == "loose" else set())


@pytest.mark.parametrize(
    ("layer", "count"),
    [
        (Layer("chain"), 2),
        slow(Layer("loose"), 2),
        slow(Layer("net", size=64), 1),
    ],
    ids=str,
)
def test_other_shapes_take_the_separate_kernels(nibble, layer, count):
    case = layer.case(2, count)
    session = nibble.open(case.model())
    assert_right(case, session.run(case.feeds))
    assert session.kernels() & SEPARATE
    assert not session.kernels("delta_step")


def test_an_intermediate_that_others_read_is_still_computed(nibble):
    case = Layer("chain").case(1)
    case.expected["o"] = case.expected["Y"]
    fused, apart = (nibble.open(case.model(), fusion=fusion).run(case.feeds) for fusion in (1, 0))
    assert_same_outputs(fused, apart)


def test_a_short_state_is_named(nibble):
    case = Layer("chain").case(1)
    with pytest.raises(REFUSED, match=r"CausalConvWithState.*past_state has shape \[1, 1280, 2\]"):
        nibble.open(case.model()).run(case.feeds | {"earlier": case.feeds["earlier"][..., :2].copy()})


def projections(count, k, n, narrow):
    """A norm, then a quantised product and two dense ones."""
    rng = np.random.default_rng(k)
    x, gain = normal(rng, FP16, count, k), normal(rng, FP16, k, mean=1, std=0.2)
    normed = rms(x.astype(np.float64), gain, 1e-5).astype(FP16)
    product = matmul_nbits(normed, quantised(k, n))
    dense = {name: normal(rng, FP16, k, narrow, std=k**-0.5) for name in ("Wa", "Wb")}
    nodes = [node("SimplifiedLayerNormalization", ["X", "gain"], ["A"], name="norm"), *product.nodes]
    nodes += [parse_node(f"{name[1]} = MatMul (A, {name})") for name in dense]
    expected = product.expected | {
        name[1]: normed.astype(np.float64) @ w.astype(np.float64) for name, w in dense.items()
    }
    return Case(nodes, product.constants | dense | {"gain": gain}, {"X": x}, expected, FP16, floor=1)


@pytest.mark.parametrize(
    ("count", "k", "n", "narrow", "joined"),
    [
        (1, 2176, 230, 9, True),
        slow(8, 4224, 200, 16, True),
        slow(3, 128, 16, 2, True),
        slow(1, 256, 33, 4, False),
        slow(9, 256, 64, 4, False),
        *(pytest.param(count, 5120, 16384, 48, True, marks=gpu) for count in (1, 8)),
    ],
)
def test_narrow_dense_products_join_their_neighbour(each_arch, count, k, n, narrow, joined):
    case = projections(count, k, n, narrow)
    fused, apart = each_arch.open(case.model()), each_arch.open(case.model(), fusion=0, prefetch=0)
    assert_same_outputs(case.check_on(fused), apart.run(case.feeds))
    assert bool(fused.kernels("dense")) != joined


@pytest.mark.parametrize("k", [2176, slow(2048), slow(3000)])
def test_warps_split_an_odd_tile(each_arch, on_gpu, k):
    """Most blocks get three tiles. The portable kernel splits none."""
    case = matmul_nbits((1,), quantised(k, 5120 if on_gpu else 160))
    assert_same_bits(
        case.check_on(each_arch.open(case.model()))["Y"],
        each_arch.open(case.model(), arch="sm_80").run(case.feeds)["Y"],
    )


@pytest.mark.parametrize(
    ("sizes", "prompt"),
    [
        slow({"heads": 12, "kv_heads": 2}, 3),
        slow({"heads": 12, "kv_heads": 1, "head_size": 96}, 3),
        slow({"heads": 6, "kv_heads": 1}, 260),
        pytest.param({"heads": 24, "kv_heads": 4}, 700, marks=gpu),
    ],
    ids=str,
)
def test_gated_attention_is_one_launch(each_arch, seeded, sizes, prompt):
    """The three rows of positions differ. The long prompts spread a head's keys over several blocks."""
    folder = seeded(replace(SHAPES["tiny-hybrid"], context=2048, **sizes))

    def run(fusion):
        generation = Generation(each_arch.open(folder, fusion=fusion), folder, Style.FIXED, 2, prompt + 2)
        generation.row_offsets = (0, 40, 700)
        logits = generation.feed(tokens(2, prompt + 1), [prompt, 1])
        before = generation.session.stats["kernels"]
        logits = np.concatenate([logits, generation.step(tokens(2, 1))], axis=1)
        launches = {name: count - before[name] for name, count in generation.session.stats["kernels"].items()}
        return {"logits": logits} | {name: download(value) for name, value in generation.cache.items()}, launches

    (fused, launches), (apart, _) = run(1), run(0)
    assert_same_outputs(fused, apart)
    in_layers = {"int4_gemv_splitk_pf": 4 * 4 + 1, "delta_step": 3, "attention_decode": 1}
    once = dict.fromkeys(["reduce_sum", "check_positions", "attention_lengths", "gather"], 1)
    if "arch" not in each_arch.options:
        once |= {"decode_step_clear": 1, "decode_step_pf": 1}
    assert {name: count for name, count in launches.items() if count} == in_layers | once


@gpu
@pytest.mark.parametrize("batch", [1, 8])
def test_overlapping_launches_change_no_bits_at_real_sizes(nibble, seeded, batch):
    """The blocks that share a multiprocessor with a matmul's hold up its loads from shared memory."""
    folder = seeded(replace(SHAPES["qwen3.8-27b"], layers=4, vocab=512, context=512))

    def logits(**options):
        generation = Generation(nibble.open(folder, **options), folder, Style.FIXED, batch, 300)
        return generation.feed(tokens(batch, 300), [1] * 300)

    assert_same_bits(logits(), logits(prefetch=0))
