"""Writes a decoder as a model folder, in the form that onnxruntime-genai's builder exports for CUDA."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from .shapes import Shape
from .weights import Format, Weights
from .writer import MS, GraphWriter

EMBEDDING = "model.embed_tokens.weight"
PAST, PRESENT = "past_key_values.%d", "present.%d"
KEY_VALUE = ("key", "value")


def _scope(module: str) -> str:
    return "/" + module.replace(".", "/").replace("layers/", "layers.")


class _Decoder:
    """Modules are named as in a Hugging Face checkpoint."""

    def __init__(self, graph: GraphWriter, shape: Shape, form: Format, weights: Weights) -> None:
        self.graph, self.shape, self.form, self.weights = graph, shape, form, weights
        self.matmul_bytes = 0

    def matrix(self, module: str, parts: list[str], k: int, n: int) -> list[str]:
        """Stores the stacked weights of `parts`, and returns the matmul's inputs after the first."""
        names = [f"{part}.weight" for part in parts]
        if self.form.dense:
            arrays = {"weight": self.weights.dense(names, k, n)}
        else:
            packed = self.weights.int4(names, k, n)
            arrays = {"weight_Q4": packed.codes, "weight_scales": packed.scales}
            if packed.zero_points is not None:
                arrays["weight_zero_points"] = packed.zero_points
        self.matmul_bytes += sum(array.nbytes for array in arrays.values())
        return [self.graph.weight(f"{module}.MatMul.{kind}", array) for kind, array in arrays.items()]

    def matmul(self, module: str, x: str, matrix: list[str], k: int, n: int, outputs: tuple[str, ...] = ()) -> str:
        if self.form.dense:
            return self.graph.node("MatMul", _scope(module), x, *matrix, outputs=outputs)
        sizes = {"K": k, "N": n, "bits": 4, "block_size": self.form.block}
        return self.graph.node("MatMulNBits", _scope(module), x, *matrix, outputs=outputs, domain=MS, **sizes)

    def linear(self, module: str, x: str, k: int, n: int, parts: list[str] | None = None, bias: bool = False) -> str:
        parts = parts or [module]
        y = self.matmul(module, x, self.matrix(module, parts, k, n), k, n)
        if not bias:
            return y
        values = self.weights.bias([f"{part}.bias" for part in parts], n)
        return self.graph.node("Add", _scope(module), y, self.graph.weight(f"{module}.bias", values))

    def gain(self, module: str, size: int) -> str:
        return self.graph.weight(f"{module}.weight", self.weights.gain(f"{module}.weight", size))

    def norm(self, module: str, residual: str, branch: str | None, last: bool = False) -> tuple[str, str]:
        """Adds `branch` to the residual stream. Returns the normalised sum and the sum."""
        scope, gain, epsilon = _scope(module), self.gain(module, self.shape.hidden), self.shape.epsilon
        if branch is None:
            kind = "SimplifiedLayerNormalization"
            return self.graph.node(kind, scope, residual, gain, epsilon=epsilon, axis=-1, stash_type=1), residual
        outputs = [f"{scope}/output_0", "", "", f"{scope}/output_3"]
        kind, used = "SkipSimplifiedLayerNormalization", outputs[:1] if last else outputs
        self.graph.node(kind, scope, residual, branch, gain, outputs=used, domain=MS, epsilon=epsilon)
        return outputs[0], outputs[3]

    def lengths(self) -> list[str]:
        """Attention's `seqlens_k` and `total_sequence_length`, from the mask."""
        node, one, scope = self.graph.node, self.graph.integers([1]), "/model/attn_mask_reformat"
        last = node("Sub", scope, node("ReduceSum", scope, "attention_mask", one, keepdims=0), one)
        width = node("Gather", scope, node("Shape", scope, "attention_mask"), self.graph.integers(1), axis=0)
        return [
            node("Cast", f"{scope}/Sub", last, to=TensorProto.INT32),
            node("Cast", f"{scope}/Gather", width, to=TensorProto.INT32),
        ]

    def rotary_tables(self) -> list[str]:
        s = self.shape
        angles = np.outer(np.arange(s.context), s.rope_theta ** -(np.arange(0, s.head_size, 2) / s.head_size))
        tables = {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
        return [self.graph.weight(name, table.astype(self.form.dtype)) for name, table in tables.items()]

    def embed(self, head: list[str]) -> str:
        node, s, block, scope = self.graph.node, self.shape, self.form.block, "/model/embed_tokens"
        if not s.tied:
            table = self.graph.weight(EMBEDDING, self.weights.embedding(EMBEDDING, s.vocab, s.hidden))
            return node("Gather", scope, table, "input_ids")
        if self.form.dense:
            return node("Gather", scope, node("Transpose", scope, head[0], perm=[1, 0]), "input_ids")
        padded = s.hidden + -s.hidden % block
        table = node("Reshape", scope, head[0], self.graph.integers([s.vocab, padded // 2]))
        layout: dict[str, Any] = {"bits": 4, "block_size": block, "gather_axis": 0, "quantize_axis": 1}
        rows = node("GatherBlockQuantized", scope, table, "input_ids", *head[1:], domain=MS, **layout)
        if padded == s.hidden:
            return rows
        return node("Slice", scope, rows, *(self.graph.integers([bound]) for bound in (0, s.hidden, -1)))

    def project_qkv(self, module: str, x: str) -> list[str]:
        """Attention's first three inputs: Q, K and V, or all of them packed into the first."""
        s = self.shape
        widths = {f"{module}.{part}_proj": width for part, width in s.qkv_widths.items()}
        if self.form.separate_qkv:
            return [self.linear(part, x, s.hidden, width, bias=s.qkv_bias) for part, width in widths.items()]
        packed = self.linear(f"{module}.qkv_proj", x, s.hidden, sum(widths.values()), list(widths), s.qkv_bias)
        if not s.qk_norm:
            return [packed, "", ""]
        parts = [f"{_scope(module)}/Split/output_{i}" for i in range(3)]
        sizes = self.graph.integers(list(widths.values()))
        self.graph.node("Split", _scope(module), packed, sizes, outputs=parts, axis=-1)
        return parts

    def attention(self, layer: int, x: str, lengths_and_tables: list[str]) -> str:
        s, module = self.shape, f"model.layers.{layer}.self_attn"
        past, present = ([f"{cache % layer}.{part}" for part in KEY_VALUE] for cache in (PAST, PRESENT))
        inputs = [*self.project_qkv(module, x), *past, *lengths_and_tables]
        attributes: dict[str, Any] = {
            "num_heads": s.heads,
            "kv_num_heads": s.kv_heads,
            "scale": s.head_size**-0.5,
            "local_window_size": -1,
            "softcap": 0.0,
            "do_rotary": 1,
            "rotary_interleaved": 0,
        }
        if s.qk_norm:
            inputs += [""] * 5 + [self.gain(f"{module}.{part}_norm", s.head_size) for part in "qk"]
            attributes["qk_norm_epsilon"] = s.epsilon
        outputs = [f"{_scope(module)}/output_0", *present]
        x = self.graph.node("GroupQueryAttention", _scope(module), *inputs, outputs=outputs, domain=MS, **attributes)
        return self.linear(f"{module}.o_proj", x, s.qkv_widths["q"], s.hidden)

    def mlp(self, module: str, x: str) -> str:
        node, s, scope = self.graph.node, self.shape, _scope(module)
        gate, up = (self.linear(f"{module}.{part}_proj", x, s.hidden, s.ffn) for part in ("gate", "up"))
        silu = node("Mul", f"{scope}/act_fn", gate, node("Sigmoid", f"{scope}/act_fn", gate))
        return self.linear(f"{module}.down_proj", node("Mul", scope, silu, up), s.ffn, s.hidden)

    def model(self) -> onnx.ModelProto:
        s = self.shape
        shared = self.lengths() + self.rotary_tables()
        head = self.matrix("lm_head", ["model.embed_tokens" if s.tied else "lm_head"], s.hidden, s.vocab)
        residual, branch = self.embed(head), None
        for layer in range(s.layers):
            module = f"model.layers.{layer}"
            x, residual = self.norm(f"{module}.input_layernorm", residual, branch)
            x, residual = self.norm(f"{module}.post_attention_layernorm", residual, self.attention(layer, x, shared))
            branch = self.mlp(f"{module}.mlp", x)
        x, _ = self.norm("model.norm", residual, branch, last=True)
        self.matmul("lm_head", x, head, s.hidden, s.vocab, outputs=("logits",))

        info, real = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(self.form.dtype)

        def caches(cache: str, length: str) -> list[onnx.ValueInfoProto]:
            dims: list[str | int] = ["batch_size", s.kv_heads, length, s.head_size]
            return [info(f"{cache % layer}.{part}", real, dims) for part in KEY_VALUE for layer in range(s.layers)]

        ids = info("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"])
        mask = info("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"])
        logits = info("logits", real, ["batch_size", "sequence_length", s.vocab])
        return self.graph.model(
            [ids, mask, *caches(PAST, "past_sequence_length")], [logits, *caches(PRESENT, "total_sequence_length")]
        )


def _genai_config(s: Shape, tokens: dict[str, Any]) -> dict[str, Any]:
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "head_size": s.head_size,
        "hidden_size": s.hidden,
        "num_hidden_layers": s.layers,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.kv_heads,
        "inputs": {"input_ids": "input_ids", "attention_mask": "attention_mask"}
        | {f"past_{part}_names": f"{PAST}.{part}" for part in KEY_VALUE},
        "outputs": {"logits": "logits"} | {f"present_{part}_names": f"{PRESENT}.{part}" for part in KEY_VALUE},
    }
    model = {"type": s.family, "vocab_size": s.vocab, "context_length": s.context, "decoder": decoder}
    defaults = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    search = {"max_length": s.context, "past_present_share_buffer": True, "do_sample": False}
    return {"model": model | defaults | tokens, "search": search}


def write_decoder(
    folder: Path, shape: Shape, form: Format, weights: Weights, tokens: dict[str, Any] | None = None
) -> int:
    """Writes the graph, its weights and `genai_config.json`. Returns the bytes of weights that one step reads.

    `tokens` holds the ids of special tokens by their keys in the configuration. That file is written last, so a
    folder that has it is complete.
    """
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / "genai_config.json"
    config.unlink(missing_ok=True)
    with (folder / "model.onnx.data").open("wb") as data:
        decoder = _Decoder(GraphWriter(data), shape, form, weights)
        (folder / "model.onnx").write_bytes(decoder.model().SerializeToString())
    config.write_text(json.dumps(_genai_config(shape, tokens or {}), indent=2) + "\n")
    return decoder.matmul_bytes
