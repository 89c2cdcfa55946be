#!/usr/bin/env python3
"""Train a gated feed-forward block twice in PyTorch, with every product on TreeGemm, and compare the weights.

Needs an NVIDIA GPU and PyTorch for CUDA.

    tree_training.py target/release/libnibble_ep.so
"""

import argparse
import functools
import os
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort
import torch
from onnx import TensorProto, helper

PROVIDER = "NibbleExecutionProvider"
HIDDEN, INTERMEDIATE, STEPS = 512, 1536, 40
BATCHES = (256, 24)  # tokens, in turn; under 32, the weight gradients take the small-K kernel


@functools.cache
def session(trans_a: bool, trans_b: bool) -> ort.InferenceSession:
    node = helper.make_node("TreeGemm", ["A", "B"], ["Y"], domain="ai.nibble", transA=int(trans_a), transB=int(trans_b))
    a, b, y = (helper.make_tensor_value_info(name, TensorProto.BFLOAT16, [None, None]) for name in "ABY")
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid("ai.nibble", 1)]
    model = helper.make_model(helper.make_graph([node], "tree", [a, b], [y]), opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.add_provider_for_devices([device for device in ort.get_ep_devices() if device.ep_name == PROVIDER][:1], {})
    return ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def tree_gemm(a: torch.Tensor, b: torch.Tensor, *, trans_a: bool = False, trans_b: bool = False) -> torch.Tensor:
    """Multiplies two bfloat16 matrices where they lie, on the first GPU."""
    if any(tensor.dtype != torch.bfloat16 or tensor.device != torch.device("cuda", 0) for tensor in (a, b)):
        raise TypeError("TreeGemm takes bfloat16 tensors on cuda:0")
    a, b = a.contiguous(), b.contiguous()
    y = a.new_empty(a.shape[int(trans_a)], b.shape[int(not trans_b)])
    binding = session(trans_a, trans_b).io_binding()
    for bind, name, tensor in [
        (binding.bind_input, "A", a),
        (binding.bind_input, "B", b),
        (binding.bind_output, "Y", y),
    ]:
        bind(name, "cuda", 0, TensorProto.BFLOAT16, list(tensor.shape), tensor.data_ptr())
    torch.cuda.synchronize()  # Nibble has a stream of its own; the run returns when that is done
    session(trans_a, trans_b).run_with_iobinding(binding)
    return y


class TreeLinear(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """`x @ weight.T`, as in `torch.nn.functional.linear`."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x, weight)
        return tree_gemm(x, weight, trans_b=True)

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        x, weight = context.saved_tensors
        for_x, for_weight = context.needs_input_grad
        return (
            tree_gemm(upstream, weight) if for_x else None,
            tree_gemm(upstream, x, trans_a=True) if for_weight else None,
        )


def train() -> list[torch.Tensor]:
    """Teaches the block to give the magnitudes of its input, and returns its fp32 weights."""
    torch.manual_seed(0)
    shapes = [(INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
    weights = [(torch.randn(shape, device="cuda") * shape[1] ** -0.5).requires_grad_() for shape in shapes]
    batches = [torch.randn(tokens, HIDDEN, device="cuda").bfloat16() for tokens in BATCHES]
    optimizer, losses = torch.optim.Adam(weights, lr=1e-3), []
    for step in range(STEPS):
        x = batches[step % len(batches)]
        gate, up, down = (weight.bfloat16() for weight in weights)
        y = TreeLinear.apply(torch.nn.functional.silu(TreeLinear.apply(x, gate)) * TreeLinear.apply(x, up), down)
        loss = (y.float() - x.float().abs()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f} in {STEPS} steps")
    if not losses[-1] < losses[0] / 2:
        raise SystemExit("the block did not learn")
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plugin", type=Path)
    ort.register_execution_provider_library(PROVIDER, str(parser.parse_args().plugin.resolve()))
    same = all(torch.equal(first, second) for first, second in zip(train(), train(), strict=True))
    session.cache_clear()
    if not same:
        raise SystemExit("the two runs differ")
    print("both runs ended with identical weights")


if __name__ == "__main__":
    main()
