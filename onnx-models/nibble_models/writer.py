"""Collects the nodes of an ONNX graph and streams its weights to a file beside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .weights import Array

MS = "com.microsoft"
PAGE = 4096


def store(data: BinaryIO, tensor: TensorProto, array: Array) -> None:
    """Appends a tensor's values to the data file, starting a page so that they can be mapped, and notes where."""
    data.write(bytes(-data.tell() % PAGE))
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in {"location": Path(data.name).name, "offset": data.tell(), "length": array.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    data.write(array.reshape(-1).view(np.uint8).data)


class GraphWriter:
    def __init__(self, data: BinaryIO) -> None:
        self._data = data
        self._nodes: list[onnx.NodeProto] = []
        self._tensors: dict[str, TensorProto] = {}

    def weight(self, name: str, array: Array) -> str:
        tensor = TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
        store(self._data, tensor, array)
        self._tensors[name] = tensor
        return name

    def integers(self, values: int | list[int]) -> str:
        """An int64 constant. It stays inside the graph, where shape inference can read it."""
        name = f"/model/constants/INT64/{values}"
        self._tensors[name] = numpy_helper.from_array(np.array(values, np.int64), name)
        return name

    def node(self, kind: str, scope: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Adds the node `scope/kind` and returns the name of its first output."""
        name = f"{scope}/{kind}"
        outputs = outputs or [f"{name}/output_0"]
        self._nodes.append(helper.make_node(kind, inputs, outputs, name, **attributes))
        return outputs[0]

    def model(self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph = helper.make_graph(self._nodes, "main_graph", inputs, outputs, list(self._tensors.values()))
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid(MS, 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets, producer_name="nibble-models")
