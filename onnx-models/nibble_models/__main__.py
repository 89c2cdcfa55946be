"""Writes model folders that onnxruntime-genai and the `nibble` program can run."""

import argparse
import dataclasses
import sys
from pathlib import Path

from . import exports
from .decoder import write_decoder
from .seeded import SeededWeights
from .shapes import SHAPES
from .weights import BLOCKS, EXPERT_FORMS, Format


def _format(args: argparse.Namespace) -> Format:
    return Format(args.bf16, args.dense, args.block, args.asymmetric, args.separate_qkv)


def _report(out: Path, step_bytes: int) -> None:
    print(f"{out}: one decode step reads {step_bytes / 1e9:.3f} GB of weights")


def _checkpoint(args: argparse.Namespace) -> None:
    from .checkpoint import convert  # only this command needs huggingface_hub
    from .hub import UnavailableError

    if args.unavailable_note:
        args.unavailable_note.unlink(missing_ok=True)
    try:
        convert(args.source, args.out, _format(args), args.revision)
    except UnavailableError as reason:
        if not args.unavailable_note:
            raise
        args.unavailable_note.parent.mkdir(parents=True, exist_ok=True)
        args.unavailable_note.write_text(f"{reason}\n", encoding="utf-8")


def _seeded(args: argparse.Namespace) -> None:
    shape, form = dataclasses.replace(SHAPES[args.shape], qkv_bias=args.qkv_bias, tied=args.tied), _format(args)
    form = dataclasses.replace(form, experts=args.experts, dense_router=args.dense_router)
    _report(args.out, write_decoder(args.out, shape, form, SeededWeights(form, args.seed, shape)))


def _parser() -> argparse.ArgumentParser:
    form = argparse.ArgumentParser(add_help=False)
    form.add_argument("--block", type=int, choices=BLOCKS, default=32, help="weights that share a scale (32)")
    form.add_argument("--asymmetric", action="store_true", help="store a zero point for each block")
    form.add_argument("--bf16", action="store_true", help="bfloat16 in place of float16")
    form.add_argument("--dense", action="store_true", help="leave the weights unquantised")
    form.add_argument("--separate-qkv", action="store_true", help="three projections for Q, K and V")

    parser = argparse.ArgumentParser("python -m nibble_models", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    checkpoint = commands.add_parser("checkpoint", parents=[form], help="export a checkpoint with `nibble export`")
    checkpoint.add_argument("source", help="a folder, or the name of a model on the Hugging Face hub")
    checkpoint.add_argument("out", type=Path)
    checkpoint.add_argument("--revision", help="a commit, tag or branch on the hub (main)")
    note = "if the hub refuses the model or cannot be reached, write why into FILE and succeed"
    checkpoint.add_argument("--unavailable-note", type=Path, metavar="FILE", help=note)
    checkpoint.set_defaults(run=_checkpoint)

    seeded = commands.add_parser("seeded", parents=[form], help="a real model's shapes with random weights")
    seeded.add_argument("shape", choices=SHAPES)
    seeded.add_argument("out", type=Path)
    seeded.add_argument("--qkv-bias", action="store_true", help="add a bias to Q, K and V, as Qwen2 does")
    seeded.add_argument("--tied", action="store_true", help="the embedding reads the head's weights")
    seeded.add_argument("--experts", choices=EXPERT_FORMS, default="prepacked", help="how experts are stored")
    seeded.add_argument(
        "--dense-router", action="store_true", help="leave routers unquantised, as `nibble export` does"
    )
    seeded.add_argument("--seed", type=int, default=0)
    seeded.set_defaults(run=_seeded)

    export = commands.add_parser("export", help="a graph from onnxruntime-genai's builder with random weights")
    export.add_argument("name", choices=exports.names(), metavar="NAME", help="one of %(choices)s")
    export.add_argument("out", type=Path)
    export.add_argument("--seed", type=int, default=0)
    export.set_defaults(run=lambda args: exports.write_export(args.name, args.out, args.seed))
    return parser


def main() -> None:
    args = _parser().parse_args()
    try:
        args.run(args)
    except (OSError, ValueError) as problem:
        sys.exit(f"error: {problem}")


if __name__ == "__main__":
    main()
