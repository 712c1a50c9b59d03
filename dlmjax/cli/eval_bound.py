"""What `dlmjax eval` gives by default: the continuation bound, or else the process's own scores and BLEU."""

import argparse
from typing import Any

from dlmjax.core.errors import UsageError

_DRAWS = 2


def protocol_of(args: argparse.Namespace) -> dict[str, Any]:
    seed = getattr(args, "seed", 0)
    return {"max_rows": args.max_rows, "prefix_ratio": args.prefix_ratio, "draws": args.draws or _DRAWS, "seed": seed}


def measure(
    model: Any, rows: Any, args: argparse.Namespace, decoding: dict[str, Any], progress: Any
) -> tuple[dict[str, Any], list[str]]:
    """Returns the figures, and lines that say them."""
    protocol = protocol_of(args) | {"batch_size": model.options(decoding).batch_size}
    if model.process.has_bound:
        return _bound_figures(model, rows, protocol, progress)
    if protocol.pop("prefix_ratio") is not None:
        raise UsageError(f"--prefix-ratio belongs to the bound, which a {model.process.name} model does not have.")
    return _other_figures(model, rows, protocol, decoding)


def _bound_figures(model: Any, rows: Any, protocol: dict[str, Any], progress: Any) -> tuple[dict[str, Any], list[str]]:
    from dlmjax.evaluation.sources import bound_figures

    bound = bound_figures(model, rows, progress=progress, **protocol)
    lines = [f"continuation {'NLL (exact)' if bound['exact'] else 'bound'}: {_nats(bound)}"]
    lines.append(f"perplexity: {bound['perplexity']:.2f}")
    if bound["bits_per_byte"] is not None:
        lines.append(f"bits a byte: {bound['bits_per_byte']:.4f}")
    lines.append(f"scored: {bound['tokens']:,} tokens in {bound['rows']:,} rows of {len(rows[0].tokens)}")
    return bound, lines + [f"source {name}: {_summary(own)}" for name, own in bound.get("by_source", {}).items()]


def _summary(bound: dict[str, Any] | None) -> str:
    if bound is None:
        return "no token was scored. Raise any --max-rows, or give it alone."
    return f"{_nats(bound)}, perplexity {bound['perplexity']:.2f}, {bound['tokens']:,} tokens in {bound['rows']:,} rows"


def _nats(bound: dict[str, Any]) -> str:
    error = "" if bound["nelbo_stderr"] is None else f" ± {bound['nelbo_stderr']:.4f}"
    return f"{bound['nelbo']:.4f}{error} nats a token"


def _other_figures(
    model: Any, rows: Any, protocol: dict[str, Any], decoding: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    from dlmjax.evaluation.generation import generation_bleu
    from dlmjax.evaluation.held_out import held_out_scores

    bleu = generation_bleu(model, rows, max_rows=protocol["max_rows"], **decoding)
    scores = held_out_scores(model, rows, **protocol)
    if not (bleu or scores):
        raise model.process.lacks("bound, and the data has no prompts for BLEU. Add --measures or --tasks")
    figures: dict[str, Any] = {"nelbo": None, "nelbo_stderr": None}
    lines = [f"A {model.process.name} model has no bound."]
    if scores:
        figures |= scores.figures
        lines.append(scores.summary)
    if bleu:
        figures |= bleu
        lines.append(
            f"BLEU-2: {bleu['bleu2']:.4f} over {bleu['prompts']:,} prompts; shuffled {bleu['shuffled_bleu2']:.4f}"
        )
    return figures, lines
