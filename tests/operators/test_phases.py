"""A stack of products alone in the one-kernel step: every weight format, and what its hand-overs must survive."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support.case import Case, node
from support.compare import MODEL_FACTOR, TOLERANCE, assert_close, assert_same_bits, bits
from support.marks import slow
from support.matmul import matmul, quantised
from support.provider import REFUSED, Bound
from support.values import BF16, FP16, normal

KERNELS = Path(__file__).parents[2] / "kernels"
STEP, LAYERS = "decode_step_pf", 5
# Neither is whole units, the first is no whole tiles, and the second takes two spans.
NARROW, WIDE = 200, 4232


def stack(tokens, dtype=FP16, layers=LAYERS, **form):
    """Each layer adds two products to its input. The last layer's input is an output too."""
    rng, nodes, constants = np.random.default_rng(0), [], {}
    x = normal(rng, dtype, tokens, NARROW)
    values = {"x0": x.astype(np.float64)}

    def product(source, name, k, n):
        weight = quantised(k, n, dtype, **form)
        weight.scales[:] = weight.scales * (6 / k**0.5)
        own = weight.constants() | {"bias": normal(rng, dtype, n)}
        constants.update({f"{name}.{key}": array for key, array in own.items()})
        inputs = [source, *(f"{name}.{key}" if key in own else "" for key in ("B", "scales", "zero", "g_idx", "bias"))]
        nodes.append(
            node("MatMulNBits", inputs, [name], name=name, K=k, N=n, bits=weight.bits, block_size=weight.block)
        )
        values[name] = values[source] @ weight.values().T + own["bias"].astype(np.float64)

    for layer in range(layers):
        product(f"x{layer}", f"up{layer}", NARROW, WIDE)
        product(f"up{layer}", f"down{layer}", WIDE, NARROW)
        nodes.append(node("Add", [f"down{layer}", f"x{layer}"], [f"x{layer + 1}"], name=f"add{layer}"))
        values[f"x{layer + 1}"] = values[f"down{layer}"] + values[f"x{layer}"]
    expected = {name: values[name] for name in (f"x{layers - 1}", f"x{layers}")}
    return Case(nodes, constants, {"x0": x}, expected, dtype, dims={"x0": ["tokens", NARROW]})


@pytest.mark.parametrize(
    ("tokens", "form"),
    [
        (1, {}),
        (8, {"bits": 8, "block": 16, "zero_points": "packed"}),
        (2, {"bits": 2, "block": 128, "dtype": BF16}),
        slow(5, {"block": 64, "zero_points": "packed"}),
    ],
)
def test_every_format_is_right_and_has_the_chains_bits(nibble, tokens, form):
    case = stack(tokens, **form)
    session, chain = nibble.open(case.model()), nibble.open(case.model(), persistent=0)
    got, want = session.run(case.feeds), chain.run(case.feeds)
    assert session.stats["kernel_sources"] == {"persistent/clear.cu": 1, "persistent/step.cu": 1}
    for name, expected in case.expected.items():
        assert_close(got[name], expected, MODEL_FACTOR * TOLERANCE[case.dtype], name)
        assert_same_bits(got[name], want[name], name)


@pytest.mark.parametrize("pattern", [0xFFFF, 0x7FFF, 0xFE00, 0x7C01])
@pytest.mark.parametrize("where", ["x0", "up2.bias", "down2.bias", "down2.scales"])
def test_nan_of_any_pattern_is_passed_on_and_never_waited_for(nibble, where, pattern):
    case = stack(1)
    (case.feeds | case.constants)[where].reshape(-1).view(np.uint16)[:2] = pattern
    session = nibble.open(case.model())
    got, want = session.run(case.feeds), nibble.open(case.model(), persistent=0).run(case.feeds)
    assert STEP in session.kernels()
    for name, values in got.items():
        assert np.isnan(values).all()
        assert np.isnan(want[name]).all()


def test_a_wait_in_vain_ends_in_an_error_and_the_session_goes_on(nibble, tmp_path):
    """In these sources, a step of two tokens leaves one of them unsent."""
    source = shutil.copytree(KERNELS, tmp_path / "kernels") / "persistent/finish.cuh"
    assert source.read_text().count("token >= tokens_") == 1
    source.write_text(source.read_text().replace("token >= tokens_", "token >= tokens_ - (tokens_ == 2)"))
    case = stack(3)
    session = nibble.open(case.model(), kernel_dir=tmp_path / "kernels")
    before = session.run(case.feeds)
    with pytest.raises(REFUSED, match="has waited for the others in vain; the option persistent=0"):
        session.run({"x0": case.feeds["x0"][:2]})
    for name, values in session.run(case.feeds).items():
        assert (bits(values) == bits(before[name])).all()


@pytest.mark.parametrize(
    ("tokens", "layers", "options", "reason"),
    [
        (1, LAYERS, {"persistent": 0}, "the option persistent is off"),
        (1, LAYERS, {"prefetch": 0}, "the option prefetch is off"),
        (1, LAYERS, {"arch": "sm_80"}, "it needs sm_90"),
        (9, LAYERS, {}, "more than 8 tokens"),
        (1, 2, {}, "too few products"),
    ],
)
def test_the_statistics_say_why_a_step_took_the_chain(nibble, tokens, layers, options, reason):
    case = stack(tokens, layers=layers)
    session = nibble.open(case.model(), **options)
    session.run(case.feeds)
    [(given, steps)] = session.stats["chain_reasons"].items()
    assert reason in given
    assert (steps, session.stats["persistent_steps"], session.kernels("decode_step")) == (1, 0, set())


def test_an_update_in_place_does_not_move_ahead_of_a_phase_that_reads_the_old_values(nibble):
    case = stack(1)
    case.feeds["old"], case.constants["one"] = normal(np.random.default_rng(5), FP16, 1, NARROW), np.array(1, FP16)
    case.expected["new"] = case.feeds["old"] + 1
    case.nodes[2].input[1], case.nodes[11].input[1] = "old", "new"
    case.nodes.insert(3, node("Add", ["old", "one"], ["new"]))
    session = nibble.open(case.model())
    apart, in_place = session.run(case.feeds), Bound(session, case.feeds, {"new": "old"}).run()
    for name, values in apart.items():
        assert_same_bits(in_place[name], values, name)
    assert (session.stats["persistent_steps"], session.stats["chain_reasons"]) == (1, {"two tensors share memory": 1})


def test_a_node_that_is_no_phase_ends_a_run_and_is_named(nibble):
    def run(layers):
        case = stack(1, layers=layers)
        case.nodes[7].input[0] = "cut"
        case.nodes.insert(7, node("Tanh", ["up2"], ["cut"], name="in_the_way"))
        session = nibble.open(case.model())
        got, want = session.run(case.feeds), nibble.open(case.model(), persistent=0).run(case.feeds)
        for name, values in got.items():
            assert_same_bits(values, want[name], name)
        return session.stats

    assert run(LAYERS)["chain_reasons"] == {"node 'in_the_way' (Tanh) is no phase": 1}
    assert run(LAYERS + 2)["kernels"][STEP] == 1


def test_the_profile_has_each_phase(nibble, tmp_path):
    case, path = stack(1), tmp_path / "profile.json"
    nibble.open(case.model(), profile=path).run(case.feeds)
    phases = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "phase"]
    assert [event["args"]["node"] for event in phases] == [
        f"{name}{i}" for i in range(LAYERS) for name in ("up", "down")
    ]
    assert {event["name"] for event in phases} == {"int4_gemv_splitk_pf"}
    assert all(0 <= event["args"]["wait"] < event["dur"] for event in phases)


def test_a_dense_product_that_is_no_router_moves_ahead_of_a_run(nibble):
    case, apart = stack(1), matmul((1,), 64, NARROW)
    case.nodes[8].input[1] = "bent"
    case.nodes[:0] = apart.nodes[0], node("Tanh", ["Y"], ["bent"], name="bend")
    case.constants, case.feeds = case.constants | apart.constants, case.feeds | apart.feeds
    session, chain = nibble.open(case.model()), nibble.open(case.model(), persistent=0)
    got, want = session.run(case.feeds), chain.run(case.feeds)
    for name, values in got.items():
        assert_same_bits(values, want[name], name)
    assert session.stats["persistent_steps"] == 1, session.stats["chain_reasons"]
