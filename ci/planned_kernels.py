#!/usr/bin/env python3
"""List the kernel variants that the planner picks on an H100, as JSON for `compile_kernels`. It needs no GPU.

The graphs are single layers of real models' shapes, and plain products for the kernels that no decoder takes.

    planned_kernels.py path/to/examples/planned_kernels > list.json
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

from nibble_models.decoder import write_decoder
from nibble_models.seeded import SeededWeights
from nibble_models.shapes import SHAPES, Shape
from nibble_models.weights import Format

Step = dict[str, int]
"""The size of each named axis."""
Variant = dict[str, Any]

QWEN3_8B = replace(SHAPES["qwen3-8b"], layers=1, vocab=4096, context=4096)
DECODERS: list[tuple[Shape, Format]] = [
    (QWEN3_8B, Format()),
    (QWEN3_8B, Format(bf16=True, asymmetric=True, block=128)),
    (replace(SHAPES["qwen2.5-7b"], layers=1, vocab=4096, context=4096), Format(bf16=True, dense=True)),
    (replace(SHAPES["tiny-hybrid"], hidden=1024), Format()),
    (SHAPES["tiny"], Format()),
    (replace(SHAPES["tiny-moe"], hidden=1024), Format()),
    (SHAPES["tiny-gpt-oss"], Format(bf16=True, experts="mxfp4", dense_router=True)),
]
TOKENS = [1, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 1024, 2048]


def decoder_step(batch: int, tokens: int, total: int) -> Step:
    return {
        "batch_size": batch,
        "sequence_length": tokens,
        "total_sequence_length": total,
        "past_sequence_length": total,
    }


def planned(planner: str, model: Path, steps: list[Step], **options: object) -> list[Variant]:
    """What the model needs for these steps, in the order of first use."""
    inputs = onnx.load(model, load_external_data=False).graph.input
    axes = {value.name: value.type.tensor_type.shape.dim for value in inputs}
    shapes = [{name: [d.dim_value or step[d.dim_param] for d in dims] for name, dims in axes.items()} for step in steps]
    command = [planner, str(model), *(f"{key}={value}" for key, value in options.items())]
    return list(json.loads(subprocess.check_output(command, input=json.dumps(shapes), text=True)))


def write_product(path: Path, op: str, dtype: int, **attributes: Any) -> Path:
    """A square product whose weights are an input."""
    a, b, y = (helper.make_tensor_value_info(name, dtype, ["size", "size"]) for name in "aby")
    node = helper.make_node(op, ["a", "b"], ["y"], **attributes)
    onnx.save(helper.make_model(helper.make_graph([node], "product", [a, b], [y])), path)
    return path


def write_int8(path: Path, k: int = 4096, n: int = 4096) -> Path:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT16, ["size", k]) for name in "xy")
    codes = helper.make_tensor("codes", TensorProto.UINT8, [n, k // 32, 32], bytes(n * k), raw=True)
    scales = helper.make_tensor("scales", TensorProto.FLOAT16, [n, k // 32], bytes(n * k // 16), raw=True)
    form: dict[str, Any] = {"K": k, "N": n, "bits": 8, "block_size": 32}
    node = helper.make_node("MatMulNBits", ["x", "codes", "scales"], ["y"], domain="com.microsoft", **form)
    onnx.save(helper.make_model(helper.make_graph([node], "int8", [x], [y], [codes, scales])), path)
    return path


def write_paged(path: Path, token_major: bool, size: int) -> Path:
    """One PagedAttention node for steps of any mix, with 8 query heads and 2 KV heads."""
    cache = [64, 32, 2, size] if token_major else [64, 2, 32, size]
    floats: dict[str, list[int | str]] = {"q": ["size", 12 * size], "keys": [*cache], "values": [*cache]}
    integers = {"offsets": [17], "past": [16], "table": [16, 4]}
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape) for name, shape in floats.items()]
    inputs += [helper.make_tensor_value_info(name, TensorProto.INT32, shape) for name, shape in integers.items()]
    names, domain = ["y", "keys.out", "values.out"], "com.microsoft" if token_major else "ai.nibble"
    slots = ["q", "", "", "keys", "values", *integers]
    node = helper.make_node("PagedAttention", slots, names, domain=domain, num_heads=8, kv_num_heads=2)
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, None) for name in names]
    onnx.save(helper.make_model(helper.make_graph([node], "paged", inputs, outputs)), path)
    return path


def all_variants(planner: str, folder: Path) -> Iterator[Variant]:
    steps = [decoder_step(1, tokens, 4096) for tokens in TOKENS]
    for shape, form in DECODERS:
        write_decoder(folder, shape, form, SeededWeights(form))
        for invariant in (0, 1):
            yield from planned(planner, folder / "model.onnx", steps, batch_invariant=invariant)
        if not form.dense:
            yield from planned(planner, folder / "model.onnx", steps, activations="int8")
    path, sizes = folder / "product.onnx", [{"size": size} for size in (64, 256, 1280, 4096)]
    yield from planned(planner, write_int8(path), sizes)
    for invariant in (0, 1):
        yield from planned(planner, write_paged(path, False, 128), sizes[:1], batch_invariant=invariant)
    yield from planned(planner, write_paged(path, True, 256), sizes[:1])
    yield from planned(planner, write_product(path, "MatMul", TensorProto.FLOAT16), sizes)
    yield from planned(planner, write_product(path, "Gemm", TensorProto.BFLOAT16, transA=1, alpha=2.0), sizes)
    yield from planned(planner, write_product(path, "MatMul", TensorProto.BFLOAT16), sizes, gemm="tree")


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        variants = {json.dumps(variant): variant for variant in all_variants(sys.argv[1], Path(folder))}
    # The emulator cannot run these, so this list is all that compiles them against their calls.
    kernels = Path(__file__).parents[1] / "kernels"
    hopper_only = {str(path.relative_to(kernels)) for path in kernels.rglob("*wgmma*.cu")}
    if missing := hopper_only - {variant["source"] for variant in variants.values()}:
        print(f"no graph here leads to {', '.join(sorted(missing))}; add one to {__file__}", file=sys.stderr)
        return 1
    print("[\n" + ",\n".join(variants) + "\n]")
    return 0


if __name__ == "__main__":
    sys.exit(main())
