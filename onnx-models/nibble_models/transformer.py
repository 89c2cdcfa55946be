"""The graph of a decoder, in the form that onnxruntime-genai's builder exports for CUDA."""

from typing import Any, ClassVar

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from .mixture import add_experts
from .shapes import Shape
from .weights import Format, Weights
from .writer import MS, GraphWriter

EMBEDDING = "model.embed_tokens.weight"
KEY_VALUE = ("key", "value")
GPT_OSS_WINDOW = 128


def scope_of(module: str) -> str:
    return "/" + module.replace(".", "/").replace("layers/", "layers.")


class Transformer:
    """Modules are named as in a Hugging Face checkpoint."""

    STATES: ClassVar = dict.fromkeys(KEY_VALUE, "past_key_values")
    """The kinds of state, each with the prefix of its inputs."""

    def __init__(self, graph: GraphWriter, shape: Shape, form: Format, weights: Weights) -> None:
        self.graph, self.shape, self.form, self.weights = graph, shape, form, weights
        self.matmul_bytes = 0
        self.real = helper.np_dtype_to_tensor_dtype(form.dtype)
        self._states: dict[str, list[tuple[onnx.ValueInfoProto, ...]]] = {part: [] for part in self.STATES}

    def token_inputs(self) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
            helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
        ]

    def state(self, layer: int, part: str, *dims: int | str) -> tuple[str, str]:
        """Declares a state, and returns the names of its past and its present. A dimension that is a string grows."""
        names = f"{self.STATES[part]}.{layer}.{part}", f"present.{layer}.{part}"
        shapes = ([f"{when}_{dim}" if isinstance(dim, str) else dim for dim in dims] for when in ("past", "total"))
        pair = zip(names, shapes, strict=True)
        self._states[part].append(
            tuple(helper.make_tensor_value_info(n, self.real, ["batch_size", *d]) for n, d in pair)
        )
        return names

    def split(self, scope: str, x: str, *sizes: int) -> list[str]:
        parts = [f"{scope}/Split/output_{i}" for i in range(len(sizes))]
        self.graph.node("Split", scope, x, self.graph.integers(list(sizes)), outputs=parts, axis=-1)
        return parts

    def matrix(self, module: str, parts: list[str], k: int, n: int) -> list[str]:
        """Stores the stacked weights of `parts`, and returns the matmul's inputs after the first."""
        names = [f"{part}.weight" for part in parts]
        if self.form.dense or (self.form.dense_router and module.endswith((".router", ".shared_expert_gate"))):
            arrays = {"weight": self.weights.dense(names, k, n)}
        else:
            packed = self.weights.int4(names, k, n)
            arrays = {"weight_Q4": packed.codes, "weight_scales": packed.scales}
            if packed.zero_points is not None:
                arrays["weight_zero_points"] = packed.zero_points
        self.matmul_bytes += sum(array.nbytes for array in arrays.values())
        return [self.graph.weight(f"{module}.MatMul.{kind}", array) for kind, array in arrays.items()]

    def matmul(self, module: str, x: str, matrix: list[str], k: int, n: int, outputs: tuple[str, ...] = ()) -> str:
        if len(matrix) == 1:  # no scales
            return self.graph.node("MatMul", scope_of(module), x, *matrix, outputs=outputs)
        sizes = {"K": k, "N": n, "bits": 4, "block_size": self.form.block}
        return self.graph.node("MatMulNBits", scope_of(module), x, *matrix, outputs=outputs, domain=MS, **sizes)

    def linear(self, module: str, x: str, k: int, n: int, parts: list[str] | None = None, bias: bool = False) -> str:
        parts = parts or [module]
        y = self.matmul(module, x, self.matrix(module, parts, k, n), k, n)
        if not bias:
            return y
        values = self.weights.bias([f"{part}.bias" for part in parts], n)
        return self.graph.node("Add", scope_of(module), y, self.graph.weight(f"{module}.bias", values))

    def gain(self, module: str, size: int) -> str:
        return self.graph.weight(f"{module}.weight", self.weights.gain(f"{module}.weight", size))

    def norm(
        self, module: str, residual: str, branch: str | None, last: bool = False, size: int = 0
    ) -> tuple[str, str]:
        """Adds `branch` to the residual stream. Returns the normalised sum and the sum."""
        scope, gain, epsilon = scope_of(module), self.gain(module, size or self.shape.hidden), self.shape.epsilon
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

    def rotary_form(self) -> tuple[int, DTypeLike]:
        """How many channels of a head are rotated, and the type of the tables."""
        return self.shape.head_size, self.form.dtype

    def rotary_tables(self) -> list[str]:
        s, (width, dtype) = self.shape, self.rotary_form()
        angles = np.outer(np.arange(s.context), s.rope_theta ** -(np.arange(0, width, 2) / width))
        tables = {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
        return [self.graph.weight(name, table.astype(dtype)) for name, table in tables.items()]

    def embed(self, head: list[str]) -> str:
        node, s, block, scope = self.graph.node, self.shape, self.form.block, "/model/embed_tokens"
        if not s.tied:
            table = self.graph.weight(EMBEDDING, self.weights.embedding(EMBEDDING, s.vocab, s.hidden))
            return node("Gather", scope, table, "input_ids")
        if len(head) == 1:
            return node("Gather", scope, node("Transpose", scope, head[0], perm=[1, 0]), "input_ids")
        padded = s.hidden + -s.hidden % block
        table = node("Reshape", scope, head[0], self.graph.integers([s.vocab, padded // 2]))
        layout: dict[str, Any] = {"bits": 4, "block_size": block, "gather_axis": 0, "quantize_axis": 1}
        rows = node("GatherBlockQuantized", scope, table, "input_ids", *head[1:], domain=MS, **layout)
        if padded == s.hidden:
            return rows
        return node("Slice", scope, rows, *(self.graph.integers([bound]) for bound in (0, s.hidden, -1)))

    def project_qkv(self, module: str, x: str, widths: dict[str, int]) -> list[str]:
        """Attention's first three inputs: Q, K and V, or all of them packed into the first."""
        s, bias = self.shape, self.shape.qkv_bias or self.shape.gpt_oss
        widths = {f"{module}.{part}_proj": width for part, width in widths.items()}
        if self.form.separate_qkv:
            return [self.linear(part, x, s.hidden, width, bias=bias) for part, width in widths.items()]
        packed = self.linear(f"{module}.qkv_proj", x, s.hidden, sum(widths.values()), list(widths), bias)
        return self.split(scope_of(module), packed, *widths.values()) if s.qk_norm else [packed, "", ""]

    def attend(self, layer: int, qkv: list[str], after_past: list[str], **attributes: Any) -> str:
        s, scope = self.shape, scope_of(f"model.layers.{layer}.self_attn")
        caches = (self.state(layer, part, s.kv_heads, "sequence_length", s.head_size) for part in KEY_VALUE)
        past, present = zip(*caches, strict=True)
        attributes |= {"num_heads": s.heads, "kv_num_heads": s.kv_heads, "scale": s.head_size**-0.5}
        window = GPT_OSS_WINDOW if s.gpt_oss and layer % 2 == 0 else -1
        attributes |= {"local_window_size": window, "softcap": 0.0, "rotary_interleaved": 0}
        inputs, outputs = [*qkv, *past, *after_past], [f"{scope}/output_0", *present]
        return self.graph.node("GroupQueryAttention", scope, *inputs, outputs=outputs, domain=MS, **attributes)

    def mix_tokens(self, layer: int, x: str, lengths: list[str], tables: list[str]) -> str:
        """The first half of a layer."""
        s, module = self.shape, f"model.layers.{layer}.self_attn"
        qkv, after_past = self.project_qkv(module, x, s.qkv_widths), lengths + tables
        attributes: dict[str, Any] = {"do_rotary": 1}
        if s.qk_norm:
            after_past += [""] * 5 + [self.gain(f"{module}.{part}_norm", s.head_size) for part in "qk"]
            attributes["qk_norm_epsilon"] = s.epsilon
        if s.gpt_oss:
            after_past += ["", "", self.gain(f"{module}.sinks", s.heads)]
        x = self.attend(layer, qkv, after_past, **attributes)
        return self.linear(f"{module}.o_proj", x, s.qkv_widths["q"], s.hidden, bias=s.gpt_oss)

    def mlp(self, module: str, x: str) -> str:
        node, s, scope = self.graph.node, self.shape, scope_of(module)
        gate, up = (self.linear(f"{module}.{part}_proj", x, s.hidden, s.ffn) for part in ("gate", "up"))
        silu = node("Mul", f"{scope}/act_fn", gate, node("Sigmoid", f"{scope}/act_fn", gate))
        return self.linear(f"{module}.down_proj", node("Mul", scope, silu, up), s.ffn, s.hidden)

    def mixture(self, module: str, x: str) -> str:
        node, s, scope = self.graph.node, self.shape, scope_of(module)
        assert s.experts
        scores = self.linear(f"{module}.router", x, s.hidden, s.experts[0], bias=s.gpt_oss)
        scores = node("Reshape", scope, scores, self.graph.integers([-1, s.experts[0]]))
        routed, token_bytes = add_experts(self.graph, s, self.form, self.weights, scope, x, scores)
        self.matmul_bytes += token_bytes
        if not s.delta_heads:
            return routed
        gate = node("Sigmoid", scope, self.linear(f"{module}.shared_expert_gate", x, s.hidden, 1))
        return node("GatedAdd", scope, routed, self.mlp(f"{module}.shared_expert", x), gate, domain=MS)

    def model(self) -> onnx.ModelProto:
        s = self.shape
        lengths, tables = self.lengths(), self.rotary_tables()
        head = self.matrix("lm_head", ["model.embed_tokens" if s.tied else "lm_head"], s.hidden, s.vocab)
        residual, branch = self.embed(head), None
        for layer in range(s.layers):
            module = f"model.layers.{layer}"
            x, residual = self.norm(f"{module}.input_layernorm", residual, branch)
            branch = self.mix_tokens(layer, x, lengths, tables)
            x, residual = self.norm(f"{module}.post_attention_layernorm", residual, branch)
            branch = (self.mixture if s.experts else self.mlp)(f"{module}.mlp", x)
        x, _ = self.norm("model.norm", residual, branch, last=True)
        self.matmul("lm_head", x, head, s.hidden, s.vocab, outputs=("logits",))

        logits = helper.make_tensor_value_info("logits", self.real, ["batch_size", "sequence_length", s.vocab])
        pasts, presents = zip(*(pair for pairs in self._states.values() for pair in pairs), strict=True)
        return self.graph.model([*self.token_inputs(), *pasts], [logits, *presents])
