"""Arguments and output that several commands share."""

import argparse
import json
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dlmjax.language_model import LanguageModel
    from dlmjax.stored_model import StoredModel

_FIELDS = ("text", "prompt", "context", "response", "messages")
_FIELD_OPTIONS = tuple(f"{field}_field" for field in _FIELDS)
_DOCUMENT_OPTIONS = ("split_text", "chat_template")
READ_OPTIONS = ("format", "encoding", "delimiter", "quoting", "skip_bad_records", *_DOCUMENT_OPTIONS, *_FIELD_OPTIONS)


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write one JSON document to standard output")


def add_model_arguments(parser: argparse.ArgumentParser, sharding: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help="a workdir, a Hugging Face folder or a hub id")
    group = parser.add_argument_group("loading")
    group.add_argument("--step", type=int, help="which checkpoint (default: the newest)")
    group.add_argument("--weights", choices=["raw", "ema"], default="raw")
    group.add_argument("--dtype", choices=["float32", "bfloat16"])
    if not sharding:
        return
    group.add_argument("--fsdp", type=positive, default=1, help="devices to split the weights' width over")
    group.add_argument("--tensor", type=positive, default=1, help="devices to split heads and vocabulary over")


def load_model(args: argparse.Namespace) -> tuple["StoredModel", "LanguageModel"]:
    from dlmjax.loading import load_stored
    from dlmjax.parallel.compile_cache import use_compile_cache
    from dlmjax.parallel.mesh import make_mesh
    from dlmjax.training.sharing import shared_model

    use_compile_cache()
    stored = shared_model(args.model, args.step, args.weights)
    return stored, load_stored(stored, args.dtype, make_mesh(fsdp=args.fsdp, tensor=args.tensor))


def add_continuous_arguments(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """A flag that is left out stays out of `args`, so that the library's default applies."""
    flag = parser.add_argument_group(
        "continuous models (see docs/continuous.md)", argument_default=argparse.SUPPRESS
    ).add_argument
    flag("--sampler", help="ads (default), respace, ddim or ancestral")
    flag("--eta", type=float, help="for ddim (default: 0, or 1 with a control)")
    flag("--shares", type=float, nargs=3, metavar="S", help="of the steps, for the stages of ads from the cleanest")
    flag("--clamp", action=argparse.BooleanOptionalAction, help="to the nearest embedding (default: yes)")
    flag("--candidates", type=int, metavar="N", help="draw N and keep their consensus under BLEU (default: 1)")
    return flag


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading raw files")
    group.add_argument(
        "--format", choices=["text", "jsonl", "csv", "parquet", "fasta"], help="default: by each file's ending"
    )
    group.add_argument("--encoding", metavar="NAME", help="such as cp1252 (default: by the byte-order mark, or UTF-8)")
    group.add_argument("--delimiter", metavar="C", help="of CSV: a character, or tab (default: by the header row)")
    group.add_argument(
        "--quoting", action=argparse.BooleanOptionalAction, help="whether CSV cells can be quoted (default: yes)"
    )
    group.add_argument(
        "--skip-bad-records", action=argparse.BooleanOptionalAction, help="count them, and go on (default: no)"
    )
    group.add_argument(
        "--split-text", choices=["file", "paragraph", "line"], help="what a document is in a text file (default: file)"
    )
    for field in _FIELDS:
        group.add_argument(f"--{field}-field", metavar="NAME", help=f"the field that holds the {field}")
    group.add_argument(
        "--chat-template",
        action=argparse.BooleanOptionalAction,
        help="render pairs with the tokenizer's template, if it has one (default: yes)",
    )


def reading_options(args: argparse.Namespace, trained: Mapping[str, Any]) -> dict[str, Any]:
    """New files are made into documents as a run's own were. How those were encoded says nothing about these."""
    kept = _DOCUMENT_OPTIONS + (() if given(args, _FIELD_OPTIONS) else _FIELD_OPTIONS)
    return {key: trained[key] for key in kept if key in trained} | given(args, READ_OPTIONS)


def given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Returns those of the named flags that the user set."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def print_json(value: Any) -> None:
    print(json.dumps(_without_nan(value), indent=2))


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
