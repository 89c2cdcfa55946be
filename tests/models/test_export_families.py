"""`nibble export` on a tiny random checkpoint of each family, against the logits that transformers recorded for it.

The checkpoints' matrices lie on the grid of int4, so a quantised export has the same answer as an unquantised one.
"""

import json

import numpy as np
import onnx
import pytest

from support import checkpoints
from support.checkpoints import CHUNKS, IDS, expected_logits
from support.compare import assert_logits_close, assert_same_bits
from support.generation import Generation, Style, reference_logits
from support.provider import open_on_cpu
from support.values import FP16, FP32

FAMILIES = checkpoints.families()
# The CPU provider gives the winners weights that sum to 1, whatever the node says.
FOR_THE_CPU = [case for case in FAMILIES if case != "qwen3-moe-unnormalised"]


def on_cpu(folder):
    """The graph as it is written, with no twin."""
    return Generation(open_on_cpu(folder), folder, Style.PLAIN).feed(IDS, CHUNKS)


def nodes(folder, *op_types):
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    found = [node for node in graph.node if node.op_type in op_types]
    return [{a.name: onnx.helper.get_attribute_value(a) for a in node.attribute} | {"in": node.input} for node in found]


@pytest.mark.parametrize("case", FOR_THE_CPU)
def test_an_unquantised_export_computes_what_transformers_does(exported, case):
    folder = exported(case, "--bits", "float", "--type", "fp32")
    assert not nodes(folder, "MatMulNBits", "QMoE")
    assert_logits_close(on_cpu(folder), expected_logits(case), FP32)


@pytest.mark.parametrize("case", FOR_THE_CPU)
def test_the_default_export_runs_on_the_cpu_provider(exported, case):
    """That provider has no bf16, which is Gemma's default."""
    folder = exported(case, *(["--type", "fp16"] if "gemma" in case else []))
    assert_logits_close(on_cpu(folder), expected_logits(case), FP16)


@pytest.mark.parametrize("case", FAMILIES)
def test_the_default_export_runs_on_nibble(nibble, exported, case):
    session = nibble.open(folder := exported(case))
    generation = Generation(session, folder, Style.GROWING_MASK)
    assert_logits_close(generation.feed(IDS, CHUNKS), expected_logits(case), generation.dtype)
    assert (session.stats["declined"], session.stats["fallbacks"]) == ({}, 0)
    assert session.kernels("int4_gemv")
    assert not session.kernels("matmul_nbits_general")
    assert bool(session.kernels("delta_step")) == case.startswith("qwen3.5")


@pytest.mark.parametrize("case", ["gpt-oss", "qwen3-moe", "qwen3.5-moe", "granite-moe", "mixtral"])
def test_an_export_with_experts_decodes_in_one_kernel_with_the_chains_bits(nibble, exported, case):
    """Its routers are dense."""
    sessions = [nibble.open(folder := exported(case)), nibble.open(folder, persistent=0)]
    got, want = (Generation(session, folder, Style.FIXED, capacity=16).feed(IDS, CHUNKS) for session in sessions)
    assert sessions[0].stats["persistent_steps"] == CHUNKS.count(1), sessions[0].stats["chain_reasons"]
    assert_same_bits(got, want, "logits")


@pytest.mark.parametrize(
    ("case", "flags"),
    [("gemma3-multimodal", ["--type", "fp16"]), ("llama3", ["--bits", "float"])],
    ids=["fp16", "float"],
)
def test_other_forms_run_on_nibble(nibble, exported, case, flags):
    session = nibble.open(folder := exported(case, *flags))
    assert_logits_close(Generation(session, folder, Style.GROWING_MASK).feed(IDS, CHUNKS), expected_logits(case), FP16)


@pytest.mark.parametrize(
    ("flags", "layers", "head", "block", "zero_points"),
    [
        ([], 4, 8, 32, False),
        (["--bits", "8", "--head-bits", "4"], 8, 4, 32, False),
        (["--zero-points", "--head-bits", "4", "--separate-qkv"], 4, 4, 32, True),
    ],
)
@pytest.mark.parametrize("case", ["llama3", "phi4", "granite-moe"])
def test_flags_choose_the_format(exported, case, flags, layers, head, block, zero_points):
    folder = exported(case, "--type", "fp32", *flags)
    *body, last = nodes(folder, "MatMulNBits")
    (table,) = nodes(folder, "GatherBlockQuantized")
    assert {node["bits"] for node in body} | {node["expert_weight_bits"] for node in nodes(folder, "QMoE")} == {layers}
    assert (last["bits"], table["bits"], table["in"][2]) == (head, head, last["in"][2])
    assert {(node["block_size"], len(node["in"]) == 4) for node in [*body, last]} == {(block, zero_points)}
    assert all(bool(node["in"][1]) == ("--separate-qkv" in flags) for node in nodes(folder, "GroupQueryAttention"))
    # With 8 bits, QMoE on the CPU rounds its activations from ONNX Runtime 1.31 on.
    if (case, layers) != ("granite-moe", 8):
        assert_logits_close(on_cpu(folder), expected_logits(case), FP32)


def test_a_shorter_context_keeps_the_scaling(exported):
    """LongRoPE's factor follows from the model's context. Up to the switch, there is one table and no branch."""
    folder = exported("phi4", "--type", "fp32", "--context", 8)
    assert json.loads((folder / "genai_config.json").read_text())["model"]["context_length"] == 8
    assert not nodes(folder, "If")
    assert_logits_close(reference_logits(folder, IDS[:, :8], [6, 1, 1]), expected_logits("phi4")[:, :8], FP32)


def respelled(case):
    """The case's checkpoint in the other layout that its family is published in."""
    config, tensors = checkpoints.record(case)["config"], checkpoints.tensors(case)
    if case == "gpt2":
        return config, {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    if case == "llama3":
        rope = {"rope_parameters": config["rope_scaling"] | {"rope_theta": 1e4}, "rope_scaling": None}
        return config | rope, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    if case == "gemma3-multimodal":
        kinds = {"full_attention": config["text_config"]["rope_scaling"], "sliding_attention": {"rope_theta": 1e4}}
        text = config["text_config"] | {"rope_scaling": None, "rope_parameters": kinds}
        moved = {name.replace("language_model.model.", "model.language_model."): x for name, x in tensors.items()}
        return config | {"text_config": text | {"layer_types": ["sliding_attention", "full_attention"]}}, moved
    for module in {name.partition(".0.gate_proj")[0] for name in tensors if ".experts.0.gate_proj" in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{module}.{expert}.{part}_proj.weight") for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{module}.gate_up_proj": np.concatenate([gate, up], 1), f"{module}.down_proj": down}
    assert any(name.endswith("gate_up_proj") for name in tensors)
    return config, tensors | {"mtp.fc.weight": tensors["lm_head.weight"]}


@pytest.mark.parametrize("case", ["gpt2", "llama3", "gemma3-multimodal", "qwen3.5-moe"])
def test_another_spelling_of_a_checkpoint_gives_the_same_weights(cli, exported, tmp_path, case):
    cli.run("export", checkpoints.save(tmp_path / "source", *respelled(case)), tmp_path / "out")
    assert (tmp_path / "out/model.onnx.data").read_bytes() == (exported(case) / "model.onnx.data").read_bytes()
