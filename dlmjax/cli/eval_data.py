"""The rows that `dlmjax eval` reads: given files, or the run's own validation data."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dlmjax.cli.common import given, positive
from dlmjax.cli.reading import READ_OPTIONS, reading_options
from dlmjax.errors import UsageError

if TYPE_CHECKING:
    from dlmjax.data.rows import Rows
    from dlmjax.language_model import LanguageModel
    from dlmjax.stored_model import StoredModel

_SEQ_LEN = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("data").add_argument
    flag(
        "--data",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="raw files or a prepared folder (default: the run's validation data)",
    )
    flag(
        "--prefix-ratio",
        type=float,
        metavar="R",
        help="give this share of each document; 0 is the unconditional bound (default: its prompt, or a uniform split)",
    )
    flag("--seq-len", type=positive, metavar="N", help=f"default: as in training, or {_SEQ_LEN}")
    flag("--pack", action=argparse.BooleanOptionalAction, help="default: as in training")
    flag("--separate-documents", action=argparse.BooleanOptionalAction, help="default: as in training")


@contextlib.contextmanager
def open_rows(
    args: argparse.Namespace, stored: "StoredModel", model: "LanguageModel"
) -> Iterator[tuple["Rows", dict[str, Any]]]:
    """Yields the rows, and the settings that identify them."""
    from dlmjax.config.parsing import parse_settings
    from dlmjax.data.rows import JoinedRows
    from dlmjax.display.console import Terminal
    from dlmjax.parallel import hosts
    from dlmjax.paths import as_path
    from dlmjax.training.corpora import fingerprint_of, open_validation, reopen_selection, rows_of
    from dlmjax.workdir.record import read_record

    if stored.run_config is None and not args.data:
        raise UsageError(f"{args.model} is not a workdir, so it has no validation data. Give --data.")
    terminal, changes = Terminal(), given(args, ("seq_len", "pack", "separate_documents"))
    trained = (
        stored.run_config["data"] if stored.run_config else {"seq_len": min(_SEQ_LEN, model.config.context_length)}
    )
    if args.data:
        changes |= {"valid": args.data} | reading_options(args, trained)
        trained = {key: value for key, value in trained.items() if key not in READ_OPTIONS}
    data = parse_settings({"data": trained | changes}).data
    if data.seq_len > model.config.context_length:
        terminal.say(
            f"Note: rows of {data.seq_len} tokens are longer than the model's context of {model.config.context_length}."
        )
    with tempfile.TemporaryDirectory() as scratch:
        if args.data:
            selections = open_validation(data, model.tokenizer, as_path(scratch), terminal.say)
        else:
            selections = [reopen_selection(kept, stored.folder) for kept in read_record(stored.folder).validation]
        hosts.require_same({"the data": fingerprint_of(selections)})
        rows = JoinedRows(rows_of(selections, data, model.tokenizer, "validation", terminal.say))
        origin = {"data": data.valid or data.train, "data_sha256": fingerprint_of(selections)}
        yield rows, origin | {key: getattr(data, key) for key in ("seq_len", "pack", "separate_documents", "eos_fill")}
