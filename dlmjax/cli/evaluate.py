"""Measure a model's continuation bound, which compares across objectives; or a continuous one's denoising and BLEU."""

import argparse
import dataclasses
import tempfile
from collections.abc import Callable
from typing import Any

import dlmjax
from dlmjax.cli.common import (
    READ_OPTIONS,
    add_continuous_arguments,
    add_json_argument,
    add_model_arguments,
    add_reading_arguments,
    given,
    load_model,
    positive,
    print_json,
)
from dlmjax.errors import UsageError

_SEQ_LEN = 1024
_SAMPLING_FLAGS = ("sampler", "steps", "eta", "shares", "clamp", "candidates")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="raw files or a prepared folder (default: the run's validation data)",
    )
    parser.add_argument(
        "--prefix-ratio",
        type=float,
        metavar="R",
        help="give this share of each document; 0 is the unconditional bound (default: its prompt, or a uniform split)",
    )
    parser.add_argument("--seq-len", type=positive, metavar="N", help=f"default: as in training, or {_SEQ_LEN}")
    parser.add_argument("--pack", action=argparse.BooleanOptionalAction, help="default: as in training")
    parser.add_argument("--separate-documents", action=argparse.BooleanOptionalAction, help="default: as in training")
    parser.add_argument("--max-rows", type=positive, metavar="N", help="score a random sample of rows (default: all)")
    parser.add_argument("--draws", type=positive, default=2, metavar="N", help="masks for each row (default: 2)")
    parser.add_argument("--seed", type=int, default=0, help="for the splits and masks")
    parser.add_argument("--batch-size", type=positive, default=16, metavar="N")
    add_continuous_arguments(parser)("--steps", type=int, metavar="N", help="of sampling, for BLEU (default: 20)")
    add_reading_arguments(parser)
    add_json_argument(parser)


def run(args: argparse.Namespace) -> None:
    if args.seed < 0:
        raise UsageError(f"--seed cannot be negative; got {args.seed}.")
    stored, model = load_model(args)

    from dlmjax.config.parsing import parse_settings
    from dlmjax.data.rows import JoinedRows
    from dlmjax.display.console import Terminal
    from dlmjax.parallel import hosts
    from dlmjax.paths import as_path
    from dlmjax.training.corpora import fingerprint_of, open_validation, reopen_selection, rows_of
    from dlmjax.workdir.record import read_record

    if stored.run_config is None and not args.data:
        raise UsageError(f"{args.model} is not a workdir, so it has no validation data. Give --data.")
    sampling = {name: getattr(args, name) for name in _SAMPLING_FLAGS if name in args}
    if model.config.latent and args.prefix_ratio is not None:
        raise UsageError("--prefix-ratio belongs to the continuation bound, which a continuous model does not have.")
    if sampling and not model.config.latent:
        raise UsageError(f"--{next(iter(sampling))} belongs to continuous models, and this one is not. Leave it out.")
    terminal, changes = Terminal(), given(args, (*READ_OPTIONS, "seq_len", "pack", "separate_documents"))
    if args.data:
        changes = {"valid": args.data, "format": None} | changes
    trained = (
        stored.run_config["data"] if stored.run_config else {"seq_len": min(_SEQ_LEN, model.config.context_length)}
    )
    data = parse_settings({"data": trained | changes}).data
    if data.seq_len > model.config.context_length:
        terminal.say(
            f"Note: rows of {data.seq_len} tokens are longer than the model's context of {model.config.context_length}."
        )
    protocol = {key: getattr(args, key) for key in ("max_rows", "prefix_ratio", "draws", "seed")}
    with tempfile.TemporaryDirectory() as scratch, terminal.progress() as show:
        if args.data:
            selections = open_validation(data, model.tokenizer, as_path(scratch), terminal.say)
        else:
            selections = [reopen_selection(kept, stored.folder) for kept in read_record(stored.folder).validation]
        hosts.require_same({"the data": fingerprint_of(selections)})
        rows = JoinedRows(rows_of(selections, data, model.tokenizer, "validation", terminal.say))
        decoding = vars(model.options(sampling | {"seed": args.seed})) if model.config.latent else {}
        if model.config.latent:
            figures, lines = _continuous_figures(model, rows, args, sampling)
        else:
            figures, lines = _bound_figures(model, rows, args.batch_size, protocol, show)

    if args.json:
        canvas = {key: getattr(data, key) for key in ("seq_len", "pack", "separate_documents", "eos_fill")}
        source = {
            "model": args.model,
            "step": stored.step,
            "weights": args.weights,
            "dtype": model.config.dtype,
        }
        origin = {
            "data": data.valid or data.train,
            "data_sha256": fingerprint_of(selections),
            "dlmjax": dlmjax.__version__,
        }
        print_json(
            figures
            | {"settings": source | {"attention": model.pattern.attention} | origin | canvas | protocol | decoding}
        )
        return
    print("\n".join(lines))


def _bound_figures(
    model: Any, rows: Any, batch_size: int, protocol: dict[str, Any], show: Callable[[float, str], None]
) -> tuple[dict[str, Any], list[str]]:
    from dlmjax.evaluation.likelihood import continuation_bound

    def progress(done: int, total: int) -> None:
        show(done / total, f"{done:,}/{total:,} rows")

    bound = continuation_bound(model, rows, batch_size=batch_size, progress=progress, **protocol)
    error = "" if bound.nelbo_stderr is None else f" ± {bound.nelbo_stderr:.4f}"
    return dataclasses.asdict(bound), [
        f"continuation {'NLL (exact)' if bound.exact else 'bound'}: {bound.nelbo:.4f}{error} nats a token",
        f"perplexity: {bound.perplexity:.2f}",
        *([] if bound.bits_per_byte is None else [f"bits a byte: {bound.bits_per_byte:.4f}"]),
        f"scored: {bound.tokens:,} tokens in {bound.rows:,} rows of {len(rows[0].tokens)}",
    ]


def _continuous_figures(
    model: Any, rows: Any, args: argparse.Namespace, sampling: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    from dlmjax.evaluation.denoising import denoising_scores, generation_bleu

    shared = given(args, ("max_rows", "seed", "batch_size"))
    bleu = generation_bleu(model, rows, **shared, **sampling)
    scores = denoising_scores(model, rows, draws=args.draws, **shared)
    lines = [f"denoising accuracy: {scores.accuracy:.4f}, over {scores.rows:,} rows. A continuous model has no bound."]
    if bleu:
        lines.append(
            f"BLEU-2: {bleu['bleu2']:.4f} over {bleu['prompts']:,} prompts; shuffled {bleu['shuffled_bleu2']:.4f}"
        )
    return {"nelbo": None, "nelbo_stderr": None} | dataclasses.asdict(scores) | (bleu or {}), lines
