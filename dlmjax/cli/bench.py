"""Time a standard workload on this machine."""

import argparse
import importlib

from dlmjax.cli.common import add_json_argument, positive, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workload", nargs="?", choices=["train", "sample", "data"], default="train")
    parser.add_argument("--repeats", type=positive, metavar="N", help="timed repetitions, after warm-up")
    add_json_argument(parser)


def run(args: argparse.Namespace) -> None:
    measure = importlib.import_module(f"dlmjax.bench.{args.workload}").measure
    figures = measure(args.repeats) if args.repeats else measure()
    if args.json:
        print_json(figures)
        return
    for name, value in figures.items():
        shown = f"{value:,.{0 if value >= 100 else 3}f}" if isinstance(value, float) else value
        print(f"{name.replace('_', ' '):<28}{shown}")
