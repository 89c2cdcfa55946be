"""`nibble eval`, against NumPy on the logits of a plain session that takes one token at a time."""

import json
import os
import pty
import subprocess

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.generation import Generation, Style, tokens
from support.marks import slow
from support.models import MIXED
from support.program import FAILED, copy_model, edit_graph, environment, with_tokenizer, write_words

IDS = tokens(1, 27)[0] | 2
CONTEXT = 20


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    return with_tokenizer(tiny, tmp_path_factory.mktemp("eval") / "original")


@pytest.fixture(scope="module")
def converted(cli, original):
    cli.run("convert", original, original.with_name("converted"), *MIXED)
    return original.with_name("converted")


@pytest.fixture(scope="module")
def text(original):
    return write_words(original.with_name("text.txt"), IDS)


def log_softmax(nibble, folder, windows):
    session = nibble.open(folder)
    logits = [Generation(session, folder, Style.PLAIN).feed(ids[None, :-1], [1] * (len(ids) - 1))[0] for ids in windows]
    logits = np.concatenate(logits).astype(np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def losses(log_probabilities, windows):
    targets = np.concatenate([ids[1:] for ids in windows])
    return -log_probabilities[np.arange(len(targets)), targets]


@pytest.fixture(scope="module")
def expected(nibble, original, converted):
    windows = [IDS[:CONTEXT], IDS[CONTEXT:]]
    ours, baseline = (log_softmax(nibble, folder, windows) for folder in (converted, original))
    loss, baseline_loss = losses(ours, windows), losses(baseline, windows)
    divergences, ratio = (np.exp(baseline) * (baseline - ours)).sum(-1), np.exp((loss - baseline_loss).mean())
    return {
        "tokens": 25,
        "windows": 2,
        "perplexity": np.exp(loss.mean()),
        "baseline_perplexity": np.exp(baseline_loss.mean()),
        "perplexity_change": ratio - 1,
        "perplexity_change_error": ratio * (loss - baseline_loss).std(ddof=1) / 5,
        "kl_divergence": divergences.mean(),
        "kl_divergence_p99": np.quantile(divergences, 0.99, method="inverted_cdf"),
        "top1_agreement": (ours.argmax(-1) == baseline.argmax(-1)).mean(),
    }


def test_the_figures_match_numpy(cli, original, converted, text, expected):
    flags = ("--baseline", original, "--text", text, "--context", CONTEXT, "--prefill-chunk", 1)
    assert cli.report("eval", converted, *flags)["text"] == pytest.approx(expected, rel=1e-4)
    printed = cli.run("eval", converted, *flags).stdout
    assert f"{expected['perplexity_change']:+.2%}" in printed
    assert f"{expected['kl_divergence']:.5f} nats" in printed


def test_the_start_of_a_window_can_go_unscored(cli, nibble, original, text):
    flags = ("--text", text, "--context", CONTEXT, "--prefill-chunk", 8, "--score-from")
    windows = [IDS[:CONTEXT]]  # the second is too short
    expected = np.exp(losses(log_softmax(nibble, original, windows), windows)[11:].mean())
    report = cli.report("eval", original, *flags, 11)["text"]
    assert (report["tokens"], report["perplexity"]) == (8, pytest.approx(expected, rel=1e-2))
    assert "leaves no token to predict" in cli.error("eval", original, *flags, CONTEXT - 1)


@pytest.mark.parametrize("chunk", [slow(7), CONTEXT])
def test_a_prefill_reads_the_packed_cache_as_decode_does(cli, original, converted, text, expected, chunk):
    """A step that saw its own keys and values unpacked would have no divergence at all in a window of one step."""
    flags = ("--baseline", original, "--text", text, "--context", CONTEXT, "--prefill-chunk", chunk)
    report = cli.report("eval", converted, *flags)["text"]
    assert expected["kl_divergence"] > 1e-3
    assert report["kl_divergence"] == pytest.approx(expected["kl_divergence"], rel=0.05)
    assert report["perplexity"] == pytest.approx(expected["perplexity"], rel=0.005)


def test_a_model_does_not_differ_from_itself(cli, original, text):
    report = cli.report("eval", original, "--baseline", original, "--text", text, "--tokens", 6)["text"]
    assert [report[key] for key in ("tokens", "perplexity_change", "kl_divergence", "top1_agreement")] == [5, 0, 0, 1]


def test_the_baseline_may_have_options_of_its_own(cli, original, text):
    options = ("-o", "activations=int8", "-o", "graphs=0", "--baseline-option", "activations=native")
    report = cli.report("eval", original, "--baseline", original, "--text", text, "--tokens", 6, *options)
    sides = [report[side]["options"] for side in ("stats", "baseline_stats")]
    assert [(side["activations"], side["graphs"]) for side in sides] == [("int8", False), ("native", False)]


def edit_tokenizer(source, target, edit):
    path = copy_model(source, target) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    edit(tokenizer)
    path.write_text(json.dumps(tokenizer))
    return target


def test_each_window_starts_with_the_start_token(cli, nibble, original, text, tmp_path):
    processor = {"type": "BertProcessing", "cls": ["t3", 3], "sep": ["t4", 4]}
    folder = edit_tokenizer(original, tmp_path / "model", lambda tokenizer: tokenizer.update(post_processor=processor))
    windows = [np.array([3, *ids]) for ids in (IDS[:4], IDS[4:5])]
    perplexity = np.exp(losses(log_softmax(nibble, folder, windows), windows).mean())
    report = cli.report("eval", folder, "--text", text, "--context", 5, "--tokens", 5, "--prefill-chunk", 1)["text"]
    assert report == pytest.approx({"tokens": 5, "windows": 2, "perplexity": perplexity}, rel=1e-5)


@pytest.mark.slow
def test_a_pruned_head_is_scored_a_token_at_a_time(cli, export, text, tmp_path):
    folder = with_tokenizer(export("qwen3-int4-fp16-qembed-prune-gateup"), tmp_path / "model")
    whole, single = (cli.report("eval", folder, "--text", text, "--prefill-chunk", n)["text"] for n in (64, 1))
    assert whole == single


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "bits", "scale"),
    [(TensorProto.INT8, 8, 0.04), (TensorProto.UINT8, 4, 0.4), (TensorProto.FLOAT8E4M3FN, 8, 1)],
)
def test_onnx_runtimes_quantised_cache_is_measured_too(cli, original, text, tmp_path, kind, bits, scale):
    def quantise(model):
        model.graph.initializer.append(numpy_helper.from_array(np.array([scale], np.float32), "scale"))
        attributes = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": bits}
        for node in (node for node in model.graph.node if node.op_type == "GroupQueryAttention"):
            node.input.extend(["", "", "", "scale", "scale"])
            node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        for value in (*model.graph.input[2:], *model.graph.output[1:]):
            value.type.tensor_type.elem_type = kind
            value.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"

    folder = edit_graph(original, tmp_path / "model", quantise)
    flags = ("--baseline", original, "--text", text, "--prefill-chunk")
    whole, single = (cli.report("eval", folder, *flags, chunk)["text"]["kl_divergence"] for chunk in (64, 1))
    assert 1e-5 < single < 0.02
    assert whole == pytest.approx(single, rel=0.1)
    assert cli.report("inspect", folder)["decoder"]["cache_bytes"] == 1024 * 8 * 64 * bits // 8
    assert "own cache quantisation" in cli.error("convert", folder, tmp_path / "out", "--kv", "q8")


def test_a_text_reads_alike_however_it_was_saved(cli, original, text, tmp_path):
    saved = tmp_path / "saved.txt"
    saved.write_bytes((text.read_text().replace(" ", "\r\n") + "\r\n\r\n").encode("utf-16"))
    first, second = (cli.report("eval", original, "--text", path, "--tokens", 6)["text"] for path in (text, saved))
    assert first == second


def test_bad_input_is_named(cli, original, text, tmp_path):
    texts = {b"": "no token to predict", b"t5": "no token to predict", b"caf\xe9": "UTF-8", b"t\x005\0": "not text"}
    for content, cause in texts.items():
        (tmp_path / "bad.txt").write_bytes(content)
        assert cause in cli.error("eval", original, "--text", tmp_path / "bad.txt")
    assert "cannot read" in cli.error("eval", original, "--text", tmp_path / "missing.txt")
    assert "context of 1024" in cli.error("eval", original, "--text", text, "--context", 1025)
    assert "leaves no token" in cli.error("eval", original, "--text", text, "--context", 1)
    assert "too short to hide" in cli.error("eval", original, "--needle", "--context", 30)
    assert "--text" in cli.run("eval", original, status=FAILED).stderr
    other = edit_tokenizer(original, tmp_path / "other", lambda tokens: tokens["model"]["vocab"].update(t5=6, t6=5))
    assert "different tokenizers" in cli.error("eval", original, "--text", text, "--baseline", other)


def test_a_terminal_gets_a_progress_bar(cli, original, text):
    reader, terminal = pty.openpty()
    line = cli.line("eval", original, "--text", text, "--tokens", 6)
    subprocess.run(line, stderr=terminal, stdout=subprocess.DEVNULL, env=environment(TERM="xterm"), check=True)
    os.close(terminal)
    assert b"0 of 5 tokens" in os.read(reader, 1 << 16)
    os.close(reader)
    assert not cli.run("eval", original, "--text", text, "--tokens", 6).stderr


@pytest.mark.slow
def test_a_random_model_finds_no_needle(cli, original, converted):
    depths = cli.report("eval", converted, "--baseline", original, "--needle", "--context", 90, "--trials", 1)
    depths = depths["needle"]["depths"]
    assert [(d["depth"], d["found"], d["baseline_found"]) for d in depths] == [(d, 0, 0) for d in range(0, 101, 25)]


@pytest.mark.gpu
def test_the_demo_model_finds_needles(cli, demo_model):
    depths = cli.report("eval", demo_model, "--needle", "--context", 512)["needle"]["depths"]
    for depth in depths:
        assert depth["found"] == sum(trial["number"] in trial["answer"] for trial in depth["trials"])
    assert sum(depth["found"] for depth in depths) >= 15
