"""Gives a decoder the large key bias of Qwen2.5, which is known to ruin a cache of a few bits."""

import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The root mean square of Qwen2.5-7B's key bias in its first and its last layer.
SIZES = (27, 41)


def with_key_bias(source: Path, target: Path) -> Path:
    """A copy of an fp16 model of our builder with packed Q, K and V.

    The bias is in the two channels that rotate most slowly, so it adds nearly the same to every score of a query, and
    the model's predictions change little.
    """
    path = Path(shutil.copytree(source, target)) / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    nodes = model.graph.node
    head_size = model.graph.input[-1].type.tensor_type.shape.dim[3].dim_value
    layers = [index for index, node in enumerate(nodes) if node.op_type == "GroupQueryAttention"]
    for index, size in zip((layers[-1], layers[0]), reversed(SIZES), strict=True):
        attention = nodes[index]
        heads, kv_heads = (helper.get_node_attr_value(attention, name) for name in ("num_heads", "kv_num_heads"))
        bias = np.zeros((heads + 2 * kv_heads, 2, head_size // 2), np.float16)
        bias[heads : heads + kv_heads, :, -1] = size * (head_size / 2) ** 0.5
        name, unbiased = f"{attention.name}/key_bias", attention.input[0]
        attention.input[0] = f"{name}/output"
        model.graph.initializer.append(numpy_helper.from_array(bias.ravel(), name))
        nodes.insert(index, helper.make_node("Add", [unbiased, name], [f"{name}/output"]))
    path.write_bytes(model.SerializeToString())
    return target
