"""The flags of `dlmjax eval`, and the checks on how they are combined."""

import argparse
from typing import Any

from dlmjax.cli.common import add_json_argument, add_model_arguments, given, positive
from dlmjax.cli.decoding import add_continuous_arguments, add_decoding_arguments, option_value
from dlmjax.cli.reading import READ_OPTIONS, add_reading_arguments
from dlmjax.core.errors import UsageError

MODES = ("tasks", "measures", "lengths", "controls", "answers", "exact_tasks")
"""The flags that ask for more than the bound."""

NEEDS = {
    **dict.fromkeys(("data_dir", "allow_code", "fewshot", "chat"), ("tasks",)),
    **dict.fromkeys(("bertscore_judge", "mauve_judge", "room"), ("measures",)),
    **dict.fromkeys(("questions", "out", "name", "judge"), ("answers",)),
    "perplexity_judge": ("measures", "controls"),
    "shift": ("measures", "answers"),
    "save_items": ("tasks", "exact_tasks"),
    "fold_judge": ("lengths",),
    "samples": ("tasks", "lengths", "controls"),
    "limit": ("tasks", "measures", "answers", "exact_tasks"),
    "sweep": ("tasks", "measures", "lengths", "controls", "exact_tasks"),
    "plot": ("sweep", "checkpoints"),
}
"""Each flag, and those of which it needs one."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--max-rows", type=positive, metavar="N", help="compute the bound on a random sample of N rows (default: all)"
    )
    parser.add_argument("--limit", type=positive, metavar="N", help="use at most N task items, prompts or questions")
    parser.add_argument(
        "--draws",
        type=positive,
        metavar="N",
        help="the number of masks to draw per row (default: 2), or per answer of a task (default: 32)",
    )
    parser.add_argument(
        "--checkpoints",
        nargs="?",
        const="all",
        metavar="WHICH",
        help="evaluate several of a run's checkpoints: all (default), last:N, or steps such as 100,200",
    )
    _add_data_arguments(parser)
    _add_metric_arguments(parser)
    flag = parser.add_argument_group("sweeps").add_argument
    flag(
        "--sweep",
        type=_axis,
        action="append",
        metavar="NAME=A,B",
        help="try several values of a decoding flag. Repeat it to try every combination",
    )
    flag("--plot", metavar="FILE", help="plot the results of --sweep or --checkpoints to a .png, .svg or .pdf file")
    flag = parser.add_argument_group("open-ended benchmarks (`dlmjax win-rate` reads the judgments)").add_argument
    flag(
        "--answers",
        choices=["arena_hard", "mt_bench", "wildbench", "creative_writing"],
        help="generate answers for this benchmark",
    )
    flag("--questions", metavar="FILE", help="the benchmark's file of questions")
    flag("--out", metavar="FILE", help="the file to write the answers to")
    flag("--name", help="the model's name in that file (default: the file's name)")
    flag("--judge", metavar="NAME", help="the model that will judge; only creative_writing's file records it")
    add_decoding_arguments(parser)
    add_continuous_arguments(parser)
    add_reading_arguments(parser)
    add_json_argument(parser)


def check(args: argparse.Namespace, decoding: dict[str, Any]) -> None:
    if decoding.get("seed", 0) < 0:
        raise UsageError(f"--seed cannot be negative; got {args.seed}.")
    for name in given(args, tuple(NEEDS)):
        if not given(args, NEEDS[name]):
            needed = " or ".join(map(flag_of, NEEDS[name]))
            raise UsageError(f"{flag_of(name)} needs {needed}. Add that, or leave it out.")
    unread = list(given(args, READ_OPTIONS))
    if unread and not args.data:
        raise UsageError(f"{flag_of(unread[0])} says how to read --data. Add that, or leave it out.")
    if args.max_rows and not has_bound(args):
        raise UsageError("--max-rows belongs to the bound. Use --limit.")
    others = list(given(args, ("step", "average", "sweep", "answers")))
    if args.checkpoints is not None and others:
        raise UsageError(f"--{others[0]} takes one model, and --checkpoints several. Leave one of them out.")
    swept = dict(args.sweep or ())
    if len(swept) < len(args.sweep or ()) or swept.keys() & decoding.keys():
        raise UsageError("A swept setting is given twice. Put all of its values in one --sweep.")


def has_bound(args: argparse.Namespace) -> bool:
    return "bound" in args.measures if args.measures else bool(args.data) or not given(args, MODES)


def flag_of(name: str) -> str:
    return "--data task:NAME" if name == "exact_tasks" else "--" + name.replace("_", "-")


def _add_data_arguments(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("data").add_argument
    flag(
        "--data",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="files, a token store, or task:NAME, which also reports accuracy (default: the run's validation data)",
    )
    flag(
        "--prefix-ratio",
        type=float,
        metavar="R",
        help="use this share of each document as its prefix; 0 gives the unconditional bound (default: the "
        "document's prompt, or a random split)",
    )
    flag("--seq-len", type=positive, metavar="N", help="tokens per row (default: as in training, or 1024)")
    flag(
        "--pack", action=argparse.BooleanOptionalAction, help="pack plain text into full rows (default: as in training)"
    )
    flag(
        "--separate-documents",
        action=argparse.BooleanOptionalAction,
        help="keep packed documents from attending to each other (default: no, but an ar model follows its training)",
    )


def _add_metric_arguments(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("tasks").add_argument
    flag(
        "--tasks",
        type=_names,
        action="extend",
        metavar="A,B",
        help="tasks of lm-evaluation-harness, or humaneval_infilling",
    )
    flag(
        "--data-dir",
        metavar="DIR",
        help="a folder with gsm8k/, piqa/, mbpp/ or humaneval/ (default: download from the Hub)",
    )
    flag("--allow-code", action="store_true", default=None, help="allow generated code to run on this machine")
    flag("--fewshot", type=int, metavar="N", help="the number of examples in each prompt (default: the task's own)")
    flag("--chat", action="store_true", default=None, help="wrap the prompts in the chat template")
    flag("--save-items", metavar="FILE", help="write each item's prompt, answer and scores, as JSON Lines")
    flag(
        "--samples",
        type=positive,
        metavar="N",
        help="samples per code problem (default: 1), per protein length (default: 100) or per control (default: 16)",
    )
    flag = parser.add_argument_group("metrics of the data").add_argument
    flag(
        "--measures",
        type=_names,
        action="extend",
        metavar="A,B",
        help="of generated text: bleu, corpus_bleu, exact_match, rouge, distinct, repetition, self_bleu, perplexity, "
        "bertscore, mauve, or your own as FILE.py:FUNCTION. Also bound, accuracy, repair, continuation, prefix_only "
        "and recall",
    )
    flag("--shift", type=float, metavar="SHARE", help="move this share of the content tokens while decoding")
    flag("--room", type=float, metavar="R", help="use only the prompts that leave room for R times their mean response")
    for name, default in (("perplexity", "gpt2-large"), ("bertscore", "roberta-large"), ("mauve", "gpt2-large")):
        flag(
            f"--{name}-judge",
            metavar="JUDGE",
            help=f"the model that computes {name}, as a hub id or a folder (default: {default})",
        )
    flag = parser.add_argument_group("samples with no prompt").add_argument
    flag(
        "--lengths",
        type=_lengths,
        action="extend",
        metavar="N,N",
        help="sample protein sequences of these lengths, and measure them",
    )
    flag("--fold-judge", metavar="JUDGE", help="also fold the sequences, with a model such as facebook/esmfold_v1")
    flag(
        "--controls",
        nargs="+",
        action="extend",
        metavar="CONTROL",
        help="guide a continuous model's samples toward each of these, and count its successes",
    )


def _names(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if not names:
        raise argparse.ArgumentTypeError("must name at least one, with commas between")
    return names


def _lengths(text: str) -> list[int]:
    return [positive(word) for word in _names(text)]


def _axis(text: str) -> tuple[str, list[Any]]:
    name, _, values = text.partition("=")
    if not name or not all(values.split(",")):
        raise argparse.ArgumentTypeError(f"must be like steps=8,16,32, not {text!r}")
    return name.replace("-", "_"), [option_value(word) for word in values.split(",")]
