"""Options, as provider options and as environment variables, and the reports that they ask for."""

import json
from collections import Counter

import pytest

from support.generation import Generation, Style, decode, tokens
from support.matmul import matmul_nbits, quantised
from support.provider import REFUSED

CASE = matmul_nbits((1,), quantised(1024, 32))
PREFETCH_VARIABLES = ["NIBBLE_PREFETCH", "ONNX_GENAI_ZP_SPLITK_PREFETCH"]


def prefetches(session):
    (kernel,) = session.kernels("int4_gemv")
    assert session.stats["options"]["prefetch"] == kernel.endswith("_pf")
    return kernel.endswith("_pf")


def test_defaults_and_versions(nibble):
    stats = CASE.check(nibble).stats
    defaults = {"graphs": True, "prefetch": True, "fusion": True, "batch_invariant": False, "gemm": "invariant"}
    assert defaults.items() <= stats["options"].items()
    assert stats["options"]["arch"] == stats["device"]["arch"]
    assert all(stats["device"][key] for key in ("name", "driver", "ort", "nibble"))


@pytest.mark.parametrize(
    ("value", "on"), [("1", True), ("TRUE", True), ("On", True), ("0", False), ("False", False), ("off", False)]
)
def test_spellings_of_a_switch(nibble, value, on):
    assert prefetches(CASE.check(nibble, prefetch=value)) == on


@pytest.mark.parametrize("variable", PREFETCH_VARIABLES)
def test_variable_applies_unless_the_provider_option_is_given(nibble, monkeypatch, variable):
    monkeypatch.setenv(variable, "0")
    assert not prefetches(CASE.check(nibble))
    assert prefetches(CASE.check(nibble, prefetch=1))


def test_variables_are_read_once_for_each_session(nibble, monkeypatch):
    session = nibble.open(CASE.model())
    monkeypatch.setenv("NIBBLE_PREFETCH", "0")
    CASE.check_on(session)
    assert prefetches(session)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("prefetc", "1", "'prefetc'.*graphs, prefetch, fusion"),
        ("graphs", "yes", "'yes'.*graphs.*1, 0, true, false, on and off"),
        ("arch", "sm_75", "'sm_75'.*sm_80"),
        ("gemm", "fast", "'fast'.*invariant"),
        ("tuning", "all", "budget, flat and off"),
        ("graph_cache", "0", "from 1 up"),
        ("stats_file", "no/such/folder/stats", "folder that exists"),
    ],
)
def test_bad_option_is_an_error_that_says_what_is_valid(nibble, option, value, message):
    with pytest.raises(REFUSED, match=message):
        nibble.open(CASE.model(), **{option: value})


def test_bad_variable_is_an_error(nibble, monkeypatch):
    monkeypatch.setenv("NIBBLE_FUSION", "2")
    with pytest.raises(REFUSED, match=r"'2' for NIBBLE_FUSION"):
        nibble.open(CASE.model())


def test_misspelt_variable_gets_one_warning(nibble, monkeypatch, capfd):
    monkeypatch.setenv("NIBBLE_PREFECTH", "0")
    assert prefetches(CASE.check(nibble))
    assert capfd.readouterr().err.count("NIBBLE_PREFECTH") == 1


def test_stats_file_gets_a_line_when_a_session_is_released(nibble, tmp_path):
    path, last = tmp_path / "stats.jsonl", []
    for _ in range(2):
        session = CASE.check(nibble, stats_file=path)
        last.append(session.stats)
        del session
    assert [json.loads(line) for line in path.read_text().splitlines()] == last
    assert not {stats["session"] for stats in last} & {stats["session"] for stats in nibble.live_sessions()}


def test_profile_has_an_event_for_every_launch(nibble, tiny, tmp_path):
    session = nibble.open(tiny, profile=tmp_path / "trace.json")
    Generation(session, tiny, Style.FIXED).feed(tokens(1, 9), decode(5, 4))
    launches = session.stats["kernels"]
    del session
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert Counter(event["name"] for event in events) == launches
    assert len({event["args"]["step"] for event in events}) == 5
    assert all(event["ph"] == "X" and event["dur"] > 0 for event in events)
    assert all(event["args"]["bytes"] > 0 for event in events if event["name"].startswith("int4_gem"))
    # The prompt is short too. Each step has five phases in each of two layers, and the head.
    phases = [event for event in events if event.get("cat") == "phase"]
    assert len(phases) == 5 * 11
    assert any(event["args"]["wait"] for event in phases)
    # This launch moves ahead of the phases, and keeps its node.
    nodes = {event["args"]["node"] for event in events if event["name"] == "attention_lengths"}
    assert nodes == {phases[1]["args"]["node"]}
