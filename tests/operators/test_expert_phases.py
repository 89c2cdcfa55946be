"""Layers of a router and its experts in the one-kernel step: their forms, and what must stay on the chain."""

import numpy as np
import pytest

from support.case import Case, node
from support.compare import MODEL_FACTOR, TOLERANCE, assert_close, assert_same_bits
from support.experts import fp4_mixture, mixture
from support.marks import slow
from support.matmul import quantised
from support.values import BF16, normal

STEP, LAYERS, DENSE = "decode_step_pf", 5, "dense"
ONE_KERNEL = {"persistent/clear.cu": 1, "persistent/step.cu": 1}


def product(k, n, dtype, form):
    """Its constants, its weights as [n, k], and `make(x, y)` for its nodes."""
    if form == DENSE:
        matrix = quantised(k, n).values().astype(dtype)
        return {"B": matrix}, matrix.astype(np.float64), lambda x, y: node("Gemm", [x, "B"], [y], name=y, transB=1)
    matrix = quantised(k, n, dtype, **form)
    constants, sizes = matrix.constants(), {"K": k, "N": n, "bits": matrix.bits, "block_size": matrix.block}
    return constants, matrix.values(), lambda x, y: node("MatMulNBits", [x, *constants], [y], name=y, **sizes)


def stack(bits=4, block=32, fp4=None, router=None, **form):
    """Each layer adds its experts' output to its normalised input. The last layer's input is an output too.

    `router` is DENSE, or says where its format differs from the experts'.
    """
    experts, rng = fp4_mixture(fp4, **form) if fp4 else mixture(bits, block, **form), np.random.default_rng(0)
    hidden, dtype, nodes = experts.hidden, experts.dtype, []
    zero_points = "packed" if "fc1_zero_points" in experts.constants else "none"
    if router != DENSE:
        router = {"block": block, "bits": bits, "zero_points": zero_points} | (router or {})
    constants, router_weights, route = product(hidden, experts.count, dtype, router)
    constants = constants | experts.constants
    feeds = {"x0": normal(rng, dtype, 1, hidden)}
    values = {"x0": feeds["x0"].astype(np.float64)}
    for layer in range(LAYERS):
        x, gain, inputs, scores, y = (f"{name}{layer}" for name in ("x", "gain", "normalized", "scores", "y"))
        constants[gain] = normal(rng, dtype, hidden)
        mixer = experts.node(output=y)
        mixer.name, mixer.input[:2] = f"experts{layer}", [inputs, scores]
        nodes += [
            node("SimplifiedLayerNormalization", [x, gain], [inputs], name=inputs, epsilon=1e-6),
            route(inputs, scores),
            mixer,
            node("Add", [y, x], [f"x{layer + 1}"], name=f"add{layer}"),
        ]
        values[inputs] = values[x] / np.sqrt(np.mean(values[x] ** 2) + 1e-6) * constants[gain].astype(np.float64)
        mixed = experts.apply({"input": values[inputs], "router_probs": values[inputs] @ router_weights.T})
        values[f"x{layer + 1}"] = values[x] + mixed
    expected = {name: values[name] for name in (f"x{LAYERS - 1}", f"x{LAYERS}")}
    return Case(nodes, constants, feeds, expected, dtype), values


def check(nibble, case, **options):
    session, chain = nibble.open(case.model(), **options), nibble.open(case.model(), persistent=0, **options)
    got, want = session.run(case.feeds), chain.run(case.feeds)
    for name, expected in case.expected.items():
        assert_close(got[name], expected, MODEL_FACTOR * TOLERANCE[case.dtype], name)
        assert_same_bits(got[name], want[name], name)
    return session


@pytest.mark.parametrize(
    "form",
    [
        # Several spans with a ragged end, several batches of tiles, and a second round for one warp.
        {"count": 35, "k": 9, "hidden": 160, "inner": 672, "extras": ("bias",)},
        # A slot's K is cut into slices, and some blocks have no tile.
        {
            "k": 2,
            "hidden": 32,
            "inner": 1312,
            "activation_type": "relu2",
            "swiglu_fusion": 0,
            "normalize_routing_weights": 0,
        },
        # The up projection has a front, on the emulator and on a GPU. Slices are uneven, and the last unit is short.
        {"count": 4, "k": 3, "hidden": 160, "inner": 2080, "extras": ("bias",)},
        slow({"k": 8, "hidden": 32, "inner": 1056, "activation_type": "relu2", "swiglu_fusion": 0}),
        slow({"k": 3, "hidden": 1152, "inner": 128, "bits": 8, "block": 64, "extras": ("zero_points",)}),
        slow({"count": 16, "k": 16, "inner": 128, "block": 128, "dtype": BF16}),
    ],
    ids=["spans", "slices", "front", "front_without_gate", "int8", "most_slots"],
)
def test_every_form_is_right_and_has_the_chains_bits(nibble, form):
    session = check(nibble, stack(**form)[0])
    assert session.stats["kernel_sources"] == ONE_KERNEL


@pytest.mark.parametrize(
    "form",
    [
        # Each block has several batches of tiles, and some an odd number.
        {"fp4": "fp4", "k": 3, "hidden": 192, "inner": 704},
        slow({"fp4": "nvfp4", "count": 3, "k": 3, "hidden": 1344, "inner": 64, "dtype": BF16}),
        # A span of one format is cut into more pieces than one of the other.
        slow({"bits": 8, "count": 3, "hidden": 3200, "inner": 64, "router": {"bits": 4}}),
        slow({"bits": 2, "count": 3, "hidden": 3200, "inner": 64, "router": {"bits": 8}}),
        slow({"block": 64, "router": {"block": 16, "zero_points": "packed"}}),
        slow({"count": 4, "k": 3, "hidden": 160, "inner": 2080, "router": {"bits": 8}}),
        # A block has several tiles of the router, and the last pair is half.
        {"router": DENSE, "count": 83, "inner": 64},
        slow({"router": DENSE, "fp4": "fp4", "count": 3, "hidden": 4672, "inner": 64, "dtype": BF16}),
    ],
    ids=["mxfp4", "nvfp4", "wider", "narrower", "blocks", "front", "dense", "dense_long"],
)
def test_a_router_of_another_format_is_right_and_has_the_chains_bits(nibble, form):
    assert check(nibble, stack(**form)[0]).stats["kernel_sources"] == ONE_KERNEL


@pytest.mark.parametrize("pattern", [0xFFFF, 0x7FFF, 0xFE00, 0x7C01])
@pytest.mark.parametrize("where", ["x0", "scales", "B", "fc1_scales", "fc2_scales"])
def test_nan_of_any_pattern_is_passed_on_and_never_waited_for(nibble, where, pattern):
    case, _ = stack(router=DENSE if where == "B" else None)
    (case.feeds | case.constants)[where].view(np.uint16)[..., 0] = pattern
    session = nibble.open(case.model())
    assert all(np.isnan(values).all() for values in session.run(case.feeds).values())
    assert STEP in session.kernels()


def test_a_normalised_input_that_others_read_is_written(nibble):
    case, values = stack()
    name = f"normalized{LAYERS - 1}"
    case.expected[name] = values[name]
    assert STEP not in check(nibble, case).kernels()


def test_an_odd_number_of_scores_that_others_read_is_written(nibble):
    case, _ = stack(count=7)
    case.nodes.append(node("Mul", ["scores2", "zero"], ["nothing"]))
    case.constants["zero"], case.expected["nothing"] = np.zeros((), case.dtype), np.zeros((1, 7))
    assert STEP not in check(nibble, case).kernels()


@pytest.mark.parametrize(
    ("form", "options", "reason"),
    [
        ({"bits": None, "router": DENSE}, {}, "too few products"),
        ({"count": 17, "k": 17}, {}, "too few products"),
        ({}, {"batch_invariant": 1}, "too few products"),
    ],
)
def test_the_statistics_say_why_experts_took_the_chain(nibble, form, options, reason):
    [given] = check(nibble, stack(**form)[0], **options).stats["chain_reasons"]
    assert reason in given


def test_experts_of_two_formats_do_not_share_a_kernel(nibble):
    case, other = stack()[0], mixture(8)
    mixer = other.node(output="y2")
    mixer.name, mixer.input[:] = (
        "other",
        ["normalized2", "scores2", *(name and f"other_{name}" for name in mixer.input[2:])],
    )
    case.nodes[10] = mixer
    case.constants |= {f"other_{name}": array for name, array in other.constants.items()}
    session = nibble.open(case.model())
    session.run(case.feeds)
    assert session.stats["chain_reasons"] == {"node 'other' (Experts) has another form than those before it": 1}
