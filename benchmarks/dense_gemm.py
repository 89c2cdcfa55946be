#!/usr/bin/env python3
"""Time Nibble's dense matmul beside cuBLAS (through torch) on the projections of Qwen2.5-7B.

Each side replays one CUDA graph of many products with distinct weights, several times the size of L2, so the weights
are cold. Replays are queued back to back between two events, so the host's time does not count. cuBLAS reads [N, K]
weights, as in torch.nn.Linear. A ratio above 1 means that Nibble is faster.

    dense_gemm.py path/to/libnibble_ep.so
    dense_gemm.py path/to/libnibble_ep.so --rows 1 16 --option gemm=tuned
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

from time_provider import ONNX_TYPES, plugin_session

import onnxruntime as ort  # isort: skip
import torch
from onnx import TensorProto, helper

# K and N.
SHAPES = {"qkv": (3584, 4608), "out": (3584, 3584), "gate_up": (3584, 37888), "down": (18944, 3584)}
WEIGHT_BYTES = 600 << 20
REPLAYS, TRIALS = 4, 5


def open_products(plugin: Path, weights: list[torch.Tensor], options: dict[str, str]) -> ort.InferenceSession:
    """Each product has an input of its own, so that none is fused with another."""
    code, (n, k), count = ONNX_TYPES[weights[0].dtype], weights[0].shape, len(weights)
    hosts = [weight.T.contiguous().view(torch.int16).cpu().numpy() for weight in weights]
    constants = [
        TensorProto(name=f"w{i}", data_type=code, dims=[k, n], raw_data=hosts[i].tobytes()) for i in range(count)
    ]
    graph = helper.make_graph(
        [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"y{i}"]) for i in range(count)],
        "products",
        [helper.make_tensor_value_info(f"x{i}", code, ["rows", k]) for i in range(count)],
        [helper.make_tensor_value_info(f"y{i}", code, ["rows", n]) for i in range(count)],
        constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    return plugin_session(model.SerializeToString(), plugin, options)


def microseconds(replay: Callable[[], None]) -> float:
    """Nibble's stream is ordered with the default stream, which the events are on. The first replay keeps the GPU busy
    while the rest are queued."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    replay()
    start.record()
    for _ in range(REPLAYS):
        replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / REPLAYS


def measure(session: ort.InferenceSession, weights: list[torch.Tensor], rows: int) -> tuple[float, float]:
    """The microseconds of one product: Nibble's and cuBLAS's."""
    (n, k), dtype = weights[0].shape, weights[0].dtype
    x = torch.randn(rows, k, dtype=dtype)
    ours, theirs = ([torch.empty(rows, n, dtype=dtype) for _ in weights] for _ in range(2))
    binding, queued = session.io_binding(), ort.RunOptions()
    queued.add_run_config_entry("disable_synchronize_execution_providers", "1")
    for i, y in enumerate(ours):
        binding.bind_input(f"x{i}", "cuda", 0, ONNX_TYPES[dtype], [rows, k], x.data_ptr())
        binding.bind_output(f"y{i}", "cuda", 0, ONNX_TYPES[dtype], [rows, n], y.data_ptr())

    def cublas() -> None:
        for weight, y in zip(weights, theirs, strict=True):
            torch.mm(x, weight.T, out=y)

    cublas()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cublas()
    for _ in range(2):  # an eager step, and one that records
        session.run_with_iobinding(binding)
    for got, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(got, expected, rtol=0.02, atol=0.1)
    sides = (lambda: session.run_with_iobinding(binding, queued), graph.replay)
    trials = [[microseconds(side) / len(weights) for side in sides] for _ in range(TRIALS)]
    return statistics.median(trial[0] for trial in trials), statistics.median(trial[1] for trial in trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plugin", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 16, 32, 64, 512, 2048])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--type", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--option", action="append", default=[], metavar="KEY=VALUE", help="a provider option")
    args = parser.parse_args()
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    options, dtype = dict(option.split("=", 1) for option in args.option), getattr(torch, args.type)
    print(f"{torch.cuda.get_device_name()}, {args.type}: Nibble's us / cuBLAS's us (ratio)")
    print(f"{'rows':8}" + "".join(f"{rows:>22}" for rows in args.rows))
    totals = torch.zeros(len(args.rows), 2, device="cpu")

    def report(name: str, times: list[tuple[float, float]]) -> None:
        cells = (f"{ours:.1f}/{theirs:.1f} ({theirs / ours:.2f})" for ours, theirs in times)
        print(f"{name:8}" + "".join(f"{cell:>22}" for cell in cells), flush=True)

    for name in args.shapes:
        k, n = SHAPES[name]
        weights = [torch.randn(n, k, dtype=dtype) * k**-0.5 for _ in range(WEIGHT_BYTES // (2 * n * k))]
        session = open_products(args.plugin, weights, options)
        times = [measure(session, weights, rows) for rows in args.rows]
        totals += torch.tensor(times, device="cpu")
        report(name, times)
    report("layer", totals.tolist())


if __name__ == "__main__":
    main()
