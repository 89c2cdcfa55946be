#!/usr/bin/env python3
"""Time the feed-forward block of Qwen3-8B on TreeGemm, through stock ONNX Runtime, beside PyTorch on cuBLAS.

A time is the median wall time of one synchronous call, activation included. The backward pass gives the gradients of
the input and of all three weights. `error` is the largest relative distance of a result from PyTorch's.

    tree_ffn.py target/release/libnibble_ep.so
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort
import torch
from onnx import TensorProto, helper

PROVIDER = "NibbleExecutionProvider"
HIDDEN, INTERMEDIATE = 4096, 12288
INPUTS = ["x", "w_gate", "w_up", "w_down"]
MOST_ERROR = 0.03
# RL-Kernel's det_gemm on an H100, in ms, by tokens and by whether the backward pass is included.
PUBLISHED = {(1024, False): 4.85, (8192, False): 40.4, (1024, True): 15.2, (8192, True): 126.0}

# Each line is: result, operator, inputs. N and T say whether an operand of a product is transposed.
FORWARD = """
    gate NT x w_gate
    up NT x w_up
    sigmoid Sigmoid gate
    silu Mul gate sigmoid
    inner Mul silu up
    y NT inner w_down
"""
BACKWARD = """
    d_inner NN d_y w_down
    d_w_down TN d_y inner
    d_up Mul d_inner silu
    d_silu Mul d_inner up
    overlap Mul silu sigmoid
    rest Sub silu overlap
    slope Add sigmoid rest
    d_gate Mul d_silu slope
    d_w_gate TN d_gate x
    d_w_up TN d_up x
    through_gate NN d_gate w_gate
    through_up NN d_up w_up
    d_x Add through_gate through_up
"""
Tensors = dict[str, torch.Tensor]


def bound_run(program: str, inputs: Tensors, outputs: Tensors) -> Callable[[], object]:
    nodes = []
    for result, kind, *operands in map(str.split, filter(str.strip, program.splitlines())):
        if kind in ("NN", "NT", "TN"):
            a, b = (int(letter == "T") for letter in kind)
            nodes.append(helper.make_node("TreeGemm", operands, [result], domain="ai.nibble", transA=a, transB=b))
        else:
            nodes.append(helper.make_node(kind, operands, [result]))
    given, wanted = (
        [helper.make_tensor_value_info(name, TensorProto.BFLOAT16, list(tensor.shape)) for name, tensor in side.items()]
        for side in (inputs, outputs)
    )
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid("ai.nibble", 1)]
    model = helper.make_model(helper.make_graph(nodes, "ffn", given, wanted), opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.add_provider_for_devices([device for device in ort.get_ep_devices() if device.ep_name == PROVIDER][:1], {})
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    binding = session.io_binding()
    for side, bind in ((inputs, binding.bind_input), (outputs, binding.bind_output)):
        for name, tensor in side.items():
            bind(name, "cuda", 0, TensorProto.BFLOAT16, list(tensor.shape), tensor.data_ptr())
    return lambda: session.run_with_iobinding(binding)


def in_torch(inputs: Tensors) -> Tensors:
    backward, linear = "d_y" in inputs, torch.nn.functional.linear
    x, gate, up, down = leaves = [inputs[name].detach().requires_grad_(backward) for name in INPUTS]
    y = linear(torch.nn.functional.silu(linear(x, gate)) * linear(x, up), down)
    gradients = torch.autograd.grad(y, leaves, inputs["d_y"]) if backward else []
    return {"y": y.detach()} | {f"d_{name}": gradient for name, gradient in zip(INPUTS, gradients, strict=False)}


def milliseconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(14):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:]) * 1e3


def measure(weights: Tensors, tokens: int, backward: bool) -> float:
    """Prints a row of the table and returns its error."""
    names = ["x", "d_y"] if backward else ["x"]
    inputs = weights | {name: torch.randn(tokens, HIDDEN, device="cuda").bfloat16() for name in names}
    want = in_torch(inputs)
    got = {name: tensor.new_zeros(tensor.shape) for name, tensor in want.items()}
    ours = milliseconds(bound_run(FORWARD + BACKWARD * backward, inputs, got))
    library = milliseconds(lambda: in_torch(inputs))
    errors = [(got[name].float() - want[name].float()).norm() / want[name].float().norm() for name in want]
    error = float(torch.stack(errors).max())
    rate = (9 if backward else 3) * 2 * tokens * HIDDEN * INTERMEDIATE / ours / 1e9
    published, label = PUBLISHED[tokens, backward], "forward + backward" if backward else "forward"
    print(
        f"{label:18} {tokens:6} {ours:8.3f} {rate:8.0f} {published:10.2f} {published / ours:8.1f}x "
        f"{library:10.3f} {error:7.4f}",
        flush=True,
    )
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plugin", type=Path)
    plugin = parser.parse_args().plugin.resolve()
    ort.register_execution_provider_library(PROVIDER, str(plugin))
    torch.manual_seed(0)
    shapes = {"w_gate": (INTERMEDIATE, HIDDEN), "w_up": (INTERMEDIATE, HIDDEN), "w_down": (HIDDEN, INTERMEDIATE)}
    weights = {name: (torch.randn(size, device="cuda") * size[1] ** -0.5).bfloat16() for name, size in shapes.items()}
    print(torch.cuda.get_device_name())
    print("pass               tokens  tree ms  TFLOP/s  published  speed-up  cuBLAS ms   error")
    errors = [measure(weights, tokens, backward) for tokens, backward in PUBLISHED]
    if not all(error < MOST_ERROR for error in errors):
        raise SystemExit("the results are wrong")


if __name__ == "__main__":
    main()
