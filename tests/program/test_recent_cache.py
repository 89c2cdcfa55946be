"""Whole models whose packed cache keeps the first and the newest tokens exact: `--recent`, with or without a copy."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxruntime_ep_nibble as package
from support.compare import assert_same_bits
from support.generation import Generation, Style, decode, reference_logits, tokens
from support.models import MIXED, RECENT, TINY
from support.program import FAILED, with_tokenizer, write_words

EXACT_TOKENS = 4 + RECENT[-1]


def relative_errors(actual, expected):
    """One for each token."""
    return np.linalg.norm(actual.astype(np.float64) - expected, axis=-1)[0] / np.linalg.norm(expected, axis=-1)[0]


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    return with_tokenizer(tiny, tmp_path_factory.mktemp("recent") / "original")


@pytest.fixture(scope="module")
def converted(cli, original):
    cli.run("convert", original, original.with_name("converted"), *RECENT)
    return original.with_name("converted")


def test_convert_adds_the_exact_rows_and_advises_them(cli, original, tmp_path):
    old, new = (cli.run("convert", original, tmp_path / str(len(flags)), *flags) for flags in (MIXED, RECENT))
    assert ("add --recent 128" in old.stderr, new.stderr) == (True, "")
    assert not cli.run("convert", original, tmp_path / "q8", "--kv", "q8").stderr
    # 2 layers and 2 KV heads, with keys and values of 64 channels.
    rows, size = EXACT_TOKENS + 16, 2 * 2 * (EXACT_TOKENS + 16) * 256
    assert f"the newest {RECENT[-1]} tokens, in {size} bytes a sequence" in new.stdout
    report = cli.report("convert", original, tmp_path / "out", *RECENT)
    assert (report["format_version"], report["recent"], report["bytes_per_sequence"]) == (2, RECENT[-1], size)

    graph = onnx.load(tmp_path / "out/model.onnx", load_external_data=False).graph
    for values, prefix in [(graph.input, "past_key_values"), (graph.output, "present")]:
        assert [value.name for value in values[-2:]] == [f"{prefix}.{layer}.recent" for layer in (0, 1)]
        assert [dim.dim_value for dim in values[-1].type.tensor_type.shape.dim] == [0, 2, rows, 128]
    report = cli.report("inspect", tmp_path / "out")
    assert report["decoder"]["cache_bytes"] == 1024 * 2 * 2 * (26 + 36) + size
    assert report["fused"][f"PackedAttention (turbo3 keys, turbo4 values, newest {RECENT[-1]} exact)"] == 2


def test_bad_flags_are_refused(cli, original, converted, tmp_path):
    for flags, cause in [
        (("--recent", 8), "--kv"),
        (("--kv", "q8", "--recent", 1025), "1..=1024"),
        (("--keys", "q8"), "--values"),
    ]:
        for command in (("convert", original, tmp_path / "out"), ("serve", original, "--port", 0)):
            assert cause in cli.run(*command, *flags, status=FAILED).stderr
    assert "packed already" in cli.error("serve", converted, "--port", 0, *RECENT)


def test_a_plain_session_loses_nothing_until_a_token_is_packed(nibble, tiny, converted):
    ids, chunks = tokens(1, 40), [*decode(5, 10), 20, *decode(4, 1)]
    session = nibble.open(converted)
    plain, bound = (Generation(session, converted, style).feed(ids, chunks) for style in (Style.PLAIN, Style.FIXED))
    assert_same_bits(plain, bound)
    expected = reference_logits(tiny, ids, chunks)
    floor = relative_errors(Generation(nibble.open(tiny), tiny, Style.PLAIN).feed(ids, chunks), expected).max()
    errors = relative_errors(plain, expected)
    assert errors[:EXACT_TOKENS].max() < 2 * floor < errors[-1] < 0.2
    assert {"packed_decode", "packed_join"} <= session.kernels()


def test_the_flags_give_the_bits_of_a_converted_copy(cli, original, converted, tmp_path):
    text = write_words(tmp_path / "text", tokens(1, 41)[0] | 2)
    flags = ("--text", text, "--prefill-chunk", 20, *RECENT)
    assert cli.report("eval", original, "--baseline", converted, *flags)["text"]["kl_divergence_p99"] == 0
    assert cli.report("eval", original, "--baseline", original, *flags)["text"]["kl_divergence_p99"] > 0


def test_python_s_model_takes_the_flags_as_arguments(nibble, original, converted):
    def logprobs(folder, **cache):
        with package.Model(folder, **cache) as model:
            return model.score([*range(3, 19)], [*range(19, 35)]).logprobs

    compressed = logprobs(original, keys="turbo3", values="turbo4", recent=RECENT[-1])
    assert compressed == logprobs(converted) != logprobs(original)
    with pytest.warns(match="add --recent 128"):
        package.Model(original, kv="turbo4").close()
    for cache, error, cause in [
        ({"kv": "turbo5"}, ValueError, "is no cache format"),
        ({"keys": "q8"}, ValueError, "both keys and values"),
        ({"recent": 8}, ValueError, "needs kv"),
        ({"kv": "q8", "recent": 0}, ValueError, "at least 1"),
        ({"kv": "q8", "recent": 1025}, package.NibbleError, "from 1 to 1024"),
        ({"kv": "turbo3", "q8_edges": 1}, package.NibbleError, "covers all 2 attention layers"),
    ]:
        with pytest.raises(error, match=cause):
            package.Model(original, **cache)


@pytest.mark.slow
def test_calibration_takes_the_mean_of_the_packed_keys(cli, nibble, seeded, tmp_path):
    source, ids = with_tokenizer(seeded(replace(TINY, layers=1)), tmp_path / "source"), tokens(1, 128) | 2
    flags = (*RECENT, "--calibrate", write_words(tmp_path / "text", ids[0]), "--context", 128)
    cli.run("convert", source, tmp_path / "out", *flags)
    graph = onnx.load(tmp_path / "out/model.onnx", load_external_data=False).graph
    (mean,) = [numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name.endswith("key_mean")]
    before = Generation(nibble.open(source), source, Style.PLAIN)
    expected = before.step(ids)[:, :EXACT_TOKENS].astype(np.float64)
    keys = before.past()["past_key_values.0.key"][0].astype(np.float64)
    np.testing.assert_allclose(mean, keys[:, 4:].mean(1), atol=5e-3)
    logits = Generation(nibble.open(tmp_path / "out"), tmp_path / "out", Style.PLAIN).step(ids[:, :EXACT_TOKENS])
    assert relative_errors(logits, expected).max() < 0.01


def test_layers_that_evict_get_q8(cli, export, tmp_path):
    report = cli.report("convert", export("gemma3-int4-fp16"), tmp_path / "out", *RECENT)
    assert {layer["keys"] for layer in report["layers"]} == {"q8", "turbo3"}
    assert any("keep only a window" in notice for notice in report["notices"])
    assert not cli.report("inspect", tmp_path / "out")["declined"]
