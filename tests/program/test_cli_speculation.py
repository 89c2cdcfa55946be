"""`--speculate` in the program and in Python. `server/test_speculation.py` goes through the kinds of model."""

import json
import re
from dataclasses import replace

import pytest

import onnxruntime_ep_nibble as package
from support.models import MIXED, TINY
from support.program import unpageable, with_tokenizer

INVARIANT = ("-o", "batch_invariant=1")


@pytest.fixture(scope="module")
def talker(tiny, tmp_path_factory):
    return with_tokenizer(tiny, tmp_path_factory.mktemp("speculation") / "talker")


def test_a_model_that_drafts_for_itself_is_always_right(cli, talker):
    """It draws with the same random numbers, so that holds for sampling too."""
    arguments = (talker, "-p", "t5 t6", "-n", 25, "--temperature", 1, "--logprobs", *INVARIANT)
    result = cli.run("generate", *arguments, "--speculate", talker, "--drafts", 3)
    assert result.stdout == cli.run("generate", *arguments).stdout
    # The prompt gives one token, and six steps give four each.
    assert f"drafts: 18 of 18 accepted, {25 / 7:.2f} tokens a step" in result.stderr


@pytest.mark.slow
def test_a_compressed_model_drafts_and_checks(cli, talker, tmp_path):
    cli.run("convert", talker, folder := tmp_path / "converted", *MIXED)
    arguments = (folder, "-p", "t5 t6", "-n", 9, "--logprobs", *INVARIANT)
    result = cli.run("generate", *arguments, "--speculate", folder, "--drafts", 3)
    assert result.stdout == cli.run("generate", *arguments).stdout
    assert "drafts: 6 of 6 accepted" in result.stderr


def test_a_draft_model_that_is_no_faster_is_not_asked(cli, talker):
    assert "drafts: 0 of 0 accepted" in cli.run("generate", talker, "-p", "t5", "-n", 9, "--speculate", talker).stderr


def test_a_chat_keeps_its_answers(cli, talker):
    def turns(*flags):
        result = cli.run("chat", talker, "-n", 9, "--json", *INVARIANT, *flags, stdin="t5 t6\nt7\n")
        return [json.loads(line) for line in result.stdout.splitlines()]

    drafted = turns("--speculate", talker, "--drafts", 7)
    assert [turn["tokens"] for turn in drafted] == [turn["tokens"] for turn in turns()]
    assert [(turn["accepted_drafts"], turn["rejected_drafts"]) for turn in drafted] == [(7, 0)] * 2


def test_python_counts_an_answer_s_drafts(nibble, talker):
    settings = {"max_tokens": 12, "logit_bias": {7: 100}, "logprobs": True}
    with package.Model(talker, {"batch_invariant": True}) as model:
        expected = model.generate("t5", **settings)
    with package.Model(talker, {"batch_invariant": True}, speculate="ngram", drafts=3) as model:
        # The third token makes a pair that has come before. Then two steps give four each, and one the last.
        assert model.generate("t5", **settings) == replace(expected, accepted_drafts=6)
    with pytest.raises(package.NibbleError, match="1 to 7 drafts, not 8"):
        package.Model(talker, speculate="ngram", drafts=8)
    with pytest.raises(ValueError, match="needs speculate"):
        package.Model(talker, drafts=3)


def test_bench_replays_an_acceptance(cli, tiny):
    (case,) = cli.report("bench", tiny, "1x4", "-n", 16, "--replay", "3,0,2", "--drafts", 3)["cases"]
    assert (case["plain"]["tokens_a_step"], case["plain"]["drafts"]) == (1, 0)
    # Steps of 4, 1, 3, 4, 1 and 3 tokens, the last of which has room for two drafts.
    assert (case["speculating"]["accepted_drafts"], case["speculating"]["drafts"]) == (10, 17)


def test_what_cannot_speculate_is_refused(cli, talker, tiny, seeded, tmp_path):
    def refusal(model, drafter):
        return cli.error("generate", model, "-p", "t5", "--speculate", drafter)

    other = with_tokenizer(tiny, tmp_path / "other")
    words = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(words.replace('"t7"', '"seven"'))
    assert "the draft model has another vocabulary" in refusal(talker, other)
    assert "512 logits a token and the draft model has 256" in refusal(talker, seeded(replace(TINY, vocab=256)))
    assert re.search("the drafter is not .*ngram.*, and cannot be opened as a model", refusal(talker, tmp_path / "no"))
    static = unpageable(talker, tmp_path / "static")
    assert "speculation needs a paged cache, and the model cannot be paged" in refusal(static, "ngram")
    assert "the draft model cannot be paged" in refusal(talker, static)
    assert "--speculate" in cli.run("generate", talker, "-p", "t5", "--drafts", 3, status=2).stderr
    assert "--drafts needs a drafter" in cli.error("generate", talker, "-p", "t5", "--speculate", "none", "--drafts", 3)


def test_a_small_share_of_the_memory_need_not_hold_the_draft_model_s_logits(nibble, seeded):
    """256 rows of them are counted as 200 MB, and the draft model's cache is a twentieth of the two."""
    large, small = (seeded(replace(TINY, vocab=65536, **own)) for own in ({"layers": 19}, {"layers": 1}))
    with package.Model(large, batch=1, context=512, speculate=small, drafts=1) as model:
        assert model.generate([5], max_tokens=3, logit_bias={7: 100}).accepted_drafts == 1
