"""`nibble generate` pages a model at load. Its answers are compared with the model as exported, run on whole texts."""

import json

import numpy as np
import pytest

from support.generation import Generation, Style
from support.models import MIXED, RECENT
from support.program import as_snapshot, unpageable, with_tokenizer

STATIC = "requests run in static batches"
INVARIANT = ("-o", "batch_invariant=1")
LONGROPE_SWITCH = 32


def prompts():
    """Two share more than a block, and with their answers they need more than `--cache-tokens` gives."""
    rng = np.random.default_rng(0)
    shared = rng.integers(2, 500, 70).tolist()
    own = [rng.integers(2, 500, count).tolist() for count in (55, 1, 60, 29, 9)]
    return [shared + own[0], own[1], own[2], own[3], shared + own[4]]


def generate(cli, folder, tmp_path, *arguments):
    path, stats = tmp_path / "prompts.txt", tmp_path / "stats.jsonl"
    path.write_text("\n".join(" ".join(f"t{token}" for token in prompt) for prompt in prompts()))
    arguments += ("--raw", "--prompts", path, "-n", 7, "--logprobs", "-o", f"stats_file={stats}", *INVARIANT)
    result = cli.run("generate", folder, *arguments)
    kernels = json.loads(stats.read_text().splitlines()[-1])["kernels"]
    return result, [json.loads(line) for line in result.stdout.splitlines()], kernels


def check_against_unpaged(nibble, folder, answers, switch=None):
    """The least change of a 16-bit logit near the top is 100 times the bound, so those have the same bits."""
    session = nibble.open(folder, batch_invariant=1)
    for prompt, answer in zip(prompts(), answers, strict=True):
        ids = np.array([prompt + answer["tokens"][:-1]])
        # With LongRoPE, the start of a text is a text of its own.
        parts = [ids] if switch is None else [ids[:, :switch], ids]
        runs = [Generation(session, folder, Style.GROWING_MASK, capacity=256).step(part)[0] for part in parts]
        logits = np.concatenate([runs[0], runs[-1][len(runs[0]) :]])[len(prompt) - 1 :].astype(np.float64)
        assert answer["tokens"] == logits.argmax(1).tolist()
        expected = logits.max(1) - np.logaddexp.reduce(logits, axis=1)
        np.testing.assert_allclose(answer["logprobs"], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3-int4-fp16",
        "phi4-int4-fp16",
        pytest.param("gemma2-int4-fp16", marks=pytest.mark.slow),
        pytest.param("qwen2-int4-bf16", marks=pytest.mark.slow),
        pytest.param("gptoss-int4-fp16", marks=pytest.mark.slow),
        pytest.param("qwen35-int4-fp16", marks=pytest.mark.slow),
        pytest.param("qwen35-int4-fp16-gdn", marks=pytest.mark.slow),
    ],
)
def test_a_paged_export_gives_the_bits_of_the_export(cli, nibble, export, tmp_path, name):
    folder = with_tokenizer(export(name), tmp_path / "model")
    result, answers, kernels = generate(cli, folder, tmp_path, "--batch", 3, "--cache-tokens", 256)
    assert STATIC not in result.stderr
    assert kernels["sample_pick"] > 0
    # Experts, and Gemma's norms between the products, keep a model on the chain.
    assert ("decode_step_pf" in kernels) == (not name.startswith(("gemma2", "gptoss")))
    check_against_unpaged(nibble, folder, answers, LONGROPE_SWITCH if name.startswith("phi4") else None)


@pytest.mark.slow
def test_a_compressed_cache_is_paged(cli, nibble, tiny, tmp_path):
    cli.run("convert", tiny, tmp_path / "converted", *MIXED)
    folder = with_tokenizer(tmp_path / "converted", tmp_path / "model")
    result, answers, _ = generate(cli, folder, tmp_path, "--batch", 3)
    assert STATIC not in result.stderr
    check_against_unpaged(nibble, folder, answers)


@pytest.mark.parametrize("kind", ["paged", "static", pytest.param("hybrid", marks=pytest.mark.slow)])
def test_exact_rows_follow_their_sequences(cli, nibble, tiny, export, tmp_path, kind):
    folder = with_tokenizer(export("qwen35-int4-fp16") if kind == "hybrid" else tiny, tmp_path / "model")
    cli.run("convert", folder, tmp_path / "converted", *RECENT)
    source = unpageable(folder, tmp_path / "static") if kind == "static" else folder
    result, answers, kernels = generate(cli, source, tmp_path, "--batch", 3, "--cache-tokens", 256, *RECENT)
    assert (STATIC in result.stderr) == (kind == "static")
    assert kernels["packed_keep"] > 0
    assert kernels["decode_step_pf"] > 0
    check_against_unpaged(nibble, tmp_path / "converted", answers)


def test_a_pruned_head_is_paged(cli, export, tmp_path):
    folder = with_tokenizer(export("qwen3-int4-fp16-qembed-prune-gateup"), tmp_path / "model")
    result, answers, _ = generate(cli, folder, tmp_path)
    static, expected, _ = generate(cli, unpageable(folder, tmp_path / "static"), tmp_path)
    assert (STATIC in result.stderr, STATIC in static.stderr) == (False, True)
    for answer, other in zip(answers, expected, strict=True):
        assert answer["tokens"] == other["tokens"]
        np.testing.assert_allclose(answer["logprobs"], other["logprobs"], rtol=0, atol=1e-5)


def test_a_graph_that_cannot_be_paged_says_so_and_draws_the_same_tokens(cli, tiny, tmp_path):
    folder = with_tokenizer(tiny, tmp_path / "model")
    sampling = ("--temperature", 1.5, "--top-k", 100, "--top-p", 0.9, "--seed", 3)
    result, answers, kernels = generate(cli, unpageable(folder, tmp_path / "static"), tmp_path, *sampling)
    assert (
        f"{STATIC}, as the model cannot be paged: more than attention's lengths depend on attention_mask"
        in result.stderr
    )
    assert "sample_pick" not in kernels
    _, paged, kernels = generate(cli, folder, tmp_path, *sampling)
    assert kernels["sample_pick"] > 0
    assert [answer["tokens"] for answer in answers] == [answer["tokens"] for answer in paged]


@pytest.mark.parametrize("shared", [False, True])
def test_a_snapshot_of_links_is_paged(cli, tiny, tmp_path, shared):
    snapshot = as_snapshot(with_tokenizer(tiny, tmp_path / "model"), tmp_path / "hub", shared=shared)
    assert generate(cli, snapshot, tmp_path)[2]["sample_pick"] > 0


def test_an_export_that_is_paged_already_is_refused_with_the_cure(cli, export):
    assert "take an ordinary export" in cli.error("serve", export("qwen3-int4-fp16-paged"), "--port", 0)


def test_a_cache_must_hold_the_longest_sequence(cli, tiny, tmp_path):
    (tmp_path / "prompts.txt").write_text("t5 t6\n")
    arguments = ("--raw", "--prompts", tmp_path / "prompts.txt", "-n", 100, "--cache-tokens", 64)
    error = cli.error("generate", with_tokenizer(tiny, tmp_path / "model"), *arguments)
    # The prompt's 2 tokens and the answer's 100, but for the last, which is never fed.
    assert "the cache holds 64 tokens, and a sequence may need 101" in error
