"""The graph of a Qwen3.5 hybrid: three gated DeltaNet layers, then one of gated attention, and so on."""

from typing import Any, ClassVar

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from .transformer import Transformer, scope_of
from .writer import MS

PERIOD = 4
DELTA_HEAD = 128
TAPS = 4
ROTATED = 64
ROTARY_SECTIONS = [11, 11, 10]


class Hybrid(Transformer):
    STATES: ClassVar = Transformer.STATES | {"conv": "past", "recurrent": "past"}

    def token_inputs(self) -> list[onnx.ValueInfoProto]:
        dims: list[int | str] = [len(ROTARY_SECTIONS), "batch_size", "sequence_length"]
        return [*super().token_inputs(), helper.make_tensor_value_info("position_ids", TensorProto.INT64, dims)]

    def rotary_form(self) -> tuple[int, DTypeLike]:
        return ROTATED, np.float32

    def reshape(self, scope: str, x: str, *dims: int) -> str:
        return self.graph.node("Reshape", scope, x, self.graph.integers(list(dims)))

    def mix_tokens(self, layer: int, x: str, lengths: list[str], tables: list[str]) -> str:
        return (
            self.gated_attention(layer, x, lengths, tables) if (layer + 1) % PERIOD == 0 else self.delta_net(layer, x)
        )

    def norm_and_rotate(self, module: str, x: str, heads: int, tables: list[str]) -> str:
        node, size, scope = self.graph.node, self.shape.head_size, scope_of(module)
        x, _ = self.norm(module, self.reshape(f"{scope}/heads", x, 0, -1, size), None, size=size)
        x = node("Cast", f"{scope}/wide", self.reshape(scope, x, 0, -1, heads * size), to=TensorProto.FLOAT)
        layout: dict[str, Any] = {"rotary_embedding_dim": ROTATED, "mrope_section": ROTARY_SECTIONS, "mrope_layout": 1}
        x = node("MRotaryEmbedding", scope, x, "position_ids", *tables, domain=MS, num_heads=heads, **layout)
        return node("Cast", scope, x, to=self.real)

    def gated_attention(self, layer: int, x: str, lengths: list[str], tables: list[str]) -> str:
        """The projection of Q gives each head's query and then its gate."""
        s, module = self.shape, f"model.layers.{layer}.self_attn"
        node, scope, width = self.graph.node, scope_of(module), s.qkv_widths["q"]
        both, k, v = self.project_qkv(module, x, s.qkv_widths | {"q": 2 * width})
        both = self.reshape(f"{scope}/q_gate", both, 0, 0, s.heads, 2 * s.head_size)
        q, gate = (self.reshape(part, part, 0, 0, width) for part in self.split(both, both, s.head_size, s.head_size))
        q = self.norm_and_rotate(f"{module}.q_norm", q, s.heads, tables)
        k = self.norm_and_rotate(f"{module}.k_norm", k, s.kv_heads, tables)
        x = node("Mul", scope, self.attend(layer, [q, k, v], lengths, do_rotary=0), node("Sigmoid", scope, gate))
        return self.linear(f"{module}.o_proj", x, width, s.hidden)

    def convolve(self, layer: int, module: str, x: str, channels: int) -> str:
        node, scope = self.graph.node, scope_of(module)
        taps = self.weights.dense([f"{module}.weight"], TAPS, channels).T.reshape(channels, 1, TAPS)
        bias = self.weights.bias([f"{module}.bias"], channels)
        past, present = self.state(layer, "conv", channels, TAPS - 1)
        inputs = [
            node("Transpose", f"{scope}/channels_first", x, perm=[0, 2, 1]),
            self.graph.weight(f"{module}.weight", taps),
            self.graph.weight(f"{module}.bias", bias),
            past,
        ]
        outputs = [f"{scope}/output_0", present]
        x = node("CausalConvWithState", scope, *inputs, outputs=outputs, domain=MS, ndim=1, activation="silu")
        return node("Transpose", scope, x, perm=[0, 2, 1])

    def gates(self, module: str, x: str, heads: int) -> list[str]:
        """The decay and beta. Their projections are too narrow to be quantised."""
        graph, scope = self.graph, scope_of(module)

        def project(name: str) -> str:
            matrix = self.weights.dense([f"{name}.weight"], self.shape.hidden, heads)
            return graph.node("MatMul", scope_of(name), x, graph.weight(f"{name}.MatMul.weight", matrix))

        b, a = (project(f"{module}.{part}_proj") for part in "ba")
        bias, a_log = (self.weights.decay(f"{module}.{name}", heads) for name in ("dt_bias", "A_log"))
        constants = graph.weight(f"{module}.dt_bias", bias), graph.weight(f"{module}.neg_exp_A", -np.exp(a_log))
        outputs = [f"{scope}/decay", f"{scope}/beta"]
        graph.node("LinearAttentionGate", scope, a, *constants, b, outputs=outputs, domain=MS)
        return outputs

    def delta_net(self, layer: int, x: str) -> str:
        s, module = self.shape, f"model.layers.{layer}.linear_attn"
        assert s.delta_heads
        node, scope, (key_heads, heads) = self.graph.node, scope_of(module), s.delta_heads
        keys, values = key_heads * DELTA_HEAD, heads * DELTA_HEAD

        def unit_length(x: str) -> str:
            x = node("LpNormalization", x, self.reshape(x, x, 0, 0, key_heads, DELTA_HEAD), axis=-1, p=2)
            return self.reshape(x, x, 0, 0, keys)

        mixed = self.linear(f"{module}.qkv_proj", x, s.hidden, 2 * keys + values)
        z = self.linear(f"{module}.z_proj", x, s.hidden, values)
        gates = self.gates(module, x, heads)
        q, k, v = self.split(
            scope, self.convolve(layer, f"{module}.conv1d", mixed, 2 * keys + values), keys, keys, values
        )
        factor = self.graph.weight(f"{module}.q_factor", np.array(DELTA_HEAD**-0.5, self.form.dtype))
        past, present = self.state(layer, "recurrent", heads, DELTA_HEAD, DELTA_HEAD)
        inputs = [node("Mul", scope, unit_length(q), factor), unit_length(k), v, past, *gates]
        form: dict[str, Any] = {
            "q_num_heads": key_heads,
            "kv_num_heads": heads,
            "update_rule": "gated_delta",
            "scale": 1.0,
        }
        x = node("LinearAttention", scope, *inputs, outputs=[f"{scope}/output_0", present], domain=MS, **form)
        x = node("GatedRMSNorm", scope, x, self.gain(f"{module}.norm", DELTA_HEAD), z, domain=MS, epsilon=s.epsilon)
        return self.linear(f"{module}.out_proj", x, values, s.hidden)
