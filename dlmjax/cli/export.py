"""Write a model as safetensors, config and tokenizer, in its family's Hugging Face layout."""

import argparse

from dlmjax.cli.common import add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, sharding=False)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")


def run(args: argparse.Namespace) -> None:
    from dlmjax.exporting import export

    export(args.model, args.out, step=args.step, weights=args.weights, dtype=args.dtype)
    print(f"Exported {args.model} to {args.out}")
