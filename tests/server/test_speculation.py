"""With `batch_invariant=1`, no drafter changes a token or a log-probability. The reference is the plain server."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import reciter
from support.models import RECENT
from support.program import configure, copy_model, unpageable
from support.server import serving

UNPREPARED = ["nibble:graph_captures_total", "nibble:graph_eager_steps_total"]
ARGUMENTS = ("-o", "batch_invariant=1", "--context", 256, "--prefill-chunk", 32)
PLACES = range(7)
A, B = reciter.spelled("ab")
LADDER = "".join("a" * count + "b" for count in (1, *range(1, 9)))
"""A drafter that expects `a`, or as many of them as last time, is first wrong at each place in turn."""


def requests():
    """Random weights agree with no drafter. So a bias leaves two tokens, of which a drafter can guess the likelier."""
    rng = np.random.default_rng(0)
    common = {"logprobs": 2, "return_token_ids": True, "max_tokens": 24, "logit_bias": {A: 100, B: 100}}
    ladder = {"type": "json_schema", "json_schema": {"schema": {"const": LADDER}}}
    kinds = [
        {
            "temperature": 0,
            "max_tokens": 64,
            "response_format": ladder,
            "logit_bias": {A: 100},
            "prompt": [*range(3, 33)],
        },
        {"temperature": 0, "frequency_penalty": 1.25, "repetition_penalty": 1.01, "logit_bias": {A: 100, B: 86}},
        # The less the logits count, the more often a draft model agrees, and the less often the text repeats.
        {"temperature": 8},
        {"temperature": 1},
        {"temperature": 0, "max_tokens": 11},
        {"temperature": 4, "max_tokens": 200, "stop": "aab", "n": 3},
        {"temperature": 4, "max_tokens": 200, "logit_bias": {A: 100, reciter.END: 95}},
    ]
    return [common | {"prompt": rng.integers(3, 250, 5).tolist(), "seed": seed} | own for seed, own in enumerate(kinds)]


def answers(server):
    """The first four run alone, so that their steps are the same in every run."""
    ask = functools.partial(server.json, "/v1/completions")
    with ThreadPoolExecutor(4) as clients:
        return [*map(ask, requests()[:4]), *clients.map(ask, requests()[4:])]


def by_place(server, name):
    return [server.metric(name, f'position="{place}"') for place in PLACES]


@pytest.fixture(scope="module")
def spelling(tiny, export, tmp_path_factory):
    """`spelling(name)` is that model with a token for each byte."""

    @functools.cache
    def folder(name):
        path = copy_model(tiny if name == "tiny" else export(name), tmp_path_factory.mktemp("spelling") / name)
        (path / "tokenizer.json").write_text(json.dumps(reciter.tokenizer()))
        configure(path, eos_token_id=reciter.END)
        return path

    return folder


@pytest.fixture(scope="module")
def plain(cli, spelling):
    @functools.cache
    def choices(name, *flags):
        with serving(cli, spelling(name), *ARGUMENTS, *flags, "--speculate", "none") as server:
            found = [answer["choices"] for answer in answers(server)]
            assert server.metric("vllm:spec_decode_num_draft_tokens_total") == 0
        shaped, *_, stopped, ended = found
        assert {own["finish_reason"] for own in shaped + stopped + ended} == {"stop"}
        assert json.loads(shaped[0]["text"]) == LADDER
        return found

    return choices


@pytest.mark.parametrize("drafter", ["ngram", "model"])
@pytest.mark.parametrize(
    ("name", "small"),
    [
        pytest.param("tiny", "qwen35-int4-fp16", id="dense"),
        pytest.param("gemma2-int4-fp16", "tiny", id="windowed", marks=pytest.mark.slow),
        pytest.param("qwen35-int4-fp16", "tiny", id="hybrid", marks=pytest.mark.slow),
        pytest.param("gptoss-int4-fp16", "tiny", id="experts", marks=pytest.mark.slow),
    ],
)
def test_drafts_change_no_bit(cli, spelling, plain, name, small, drafter):
    source = spelling(small) if drafter == "model" else drafter
    with serving(cli, spelling(name), *ARGUMENTS, "--speculate", source, "--drafts", len(PLACES)) as server:
        # A step with a kernel that was not made ready at the start would count among these.
        unprepared = {name: server.metric(name) for name in UNPREPARED}
        found = answers(server)
        assert [answer["choices"] for answer in found] == plain(name)
        accepted = by_place(server, "vllm:spec_decode_num_accepted_tokens_per_pos_total")
        assert all(accepted), accepted
        assert all(by_place(server, "nibble:first_rejected_drafts_total"))
        assert server.metric("nibble:tokens_a_step") > 1
        assert {name: server.metric(name) for name in UNPREPARED} == unprepared
    for answer in found:
        details = answer["usage"]["completion_tokens_details"]
        assert 0 <= details["accepted_prediction_tokens"] < answer["usage"]["completion_tokens"]
    # With a grammar, with penalties and with sampling, drafts were both accepted and rejected.
    counts = np.array([list(answer["usage"]["completion_tokens_details"].values()) for answer in found[:4]])
    assert np.all([counts[0], counts[1], counts[2] + counts[3]]), counts


def test_the_server_drafts_by_default_unless_the_model_cannot_be_paged(cli, spelling, plain, tmp_path):
    with serving(cli, spelling("tiny"), *ARGUMENTS) as server:
        assert [answer["choices"] for answer in answers(server)] == plain("tiny")
        assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0
    with serving(cli, unpageable(spelling("tiny"), tmp_path / "static"), *ARGUMENTS) as server:
        assert server.json("/v1/completions", requests()[4])["usage"]["completion_tokens"] == 11
        assert server.metric("vllm:spec_decode_num_draft_tokens_total") == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", pytest.param("qwen35-int4-fp16", marks=pytest.mark.gpu)])
def test_rejected_drafts_leave_no_trace_in_the_exact_rows(cli, spelling, plain, name):
    with serving(cli, spelling(name), *ARGUMENTS, *RECENT, "--speculate", "ngram", "--drafts", len(PLACES)) as server:
        assert [answer["choices"] for answer in answers(server)] == plain(name, *RECENT)
        assert all(by_place(server, "nibble:first_rejected_drafts_total"))
