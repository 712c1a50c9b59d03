"""Decodes a benchmark's prompts, which were written with no thought for this model's context."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dlmjax.core.errors import UsageError
from dlmjax.inference.language_model import LanguageModel
from dlmjax.processes.choice import implied_process
from dlmjax.processes.types import Progress

_PROMPTS_A_CALL = 256
_logger = logging.getLogger(__name__)


def no_progress(done: int, total: int) -> None:
    pass


def start_ids(model: LanguageModel) -> list[int]:
    """What comes before a text: a published model's BOS, if its tokenizer adds one."""
    return model.tokenizer.start_ids if model.published else []


def sees_suffix(model: LanguageModel, decoding: Mapping[str, Any]) -> bool:
    """Whether the model, decoded in this way, can fill a gap."""
    return model.process.can_infill(model, model.options(decoding))


def as_decoded(model: LanguageModel, decoding: Mapping[str, Any]) -> LanguageModel:
    """Returns the model in the pattern that an `attention` among the arguments names, to score it as it decodes."""
    pattern = model.process.decoding_pattern(model, model.options(decoding))
    is_same_kind = implied_process(pattern) == implied_process(model.pattern)
    return dataclasses.replace(
        model, pattern=pattern, process=model.process if is_same_kind else implied_process(pattern)
    )


def complete(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    defaults: Mapping[str, Any],
    decoding: Mapping[str, Any],
    *,
    suffixes: Sequence[Sequence[int]] | None = None,
    progress: Progress = no_progress,
    on_cut: Callable[[int], None] = lambda index: None,
) -> list[str]:
    """Returns each prompt's continuation, cut at the first stop string.

    Args:
      model: of any kind.
      prompts: ids. One that does not fit loses its start, and its suffix loses its end.
      defaults: the benchmark's `max_new_tokens`, and any `stop`, `eos_ids` and settings of sampling.
        Its `max_new_tokens` gives way to long prompts, down to half the context.
      decoding: the user's arguments, which win. Stop strings and `eos_ids` add up.
      suffixes: one for each prompt, to fill the gap between the two.
      progress: called after each few hundred prompts.
      on_cut: called with the index of each prompt that does not fit.
    """
    context = model.config.context_length
    pairs = list(zip(prompts, suffixes or [()] * len(prompts), strict=True))
    longest = max((len(prompt) + len(suffix) for prompt, suffix in pairs), default=0)
    options = {**defaults, "max_new_tokens": min(defaults["max_new_tokens"], max(context - longest, context // 2))}
    own = model.options(decoding)
    stops = [*options.pop("stop", ()), *getattr(own, "stop_strings", ())]
    end_ids = (*options.get("eos_ids", ()), *getattr(own, "eos_ids", ()))
    known = model.process.known
    options = known(**options) | dict(decoding) | known(stop=stops, eos_ids=end_ids)
    seed = options.pop("seed", 0)
    room = context - options["max_new_tokens"]
    if room < 1 and model.process.decoding_pattern(model, own).has_blocks:
        room = context  # The context slides along.
    if room < 1:
        raise UsageError(f"max_new_tokens leaves a prompt no room in the model's context of {context}. Lower it.")
    cut = [index for index, (prompt, suffix) in enumerate(pairs) if len(prompt) + len(suffix) > room]
    for index in cut:
        on_cut(index)
    if cut:
        _logger.warning(f"Note: {len(cut):,} of {len(pairs):,} prompts were cut to {room} tokens, to fit the context.")

    texts: list[str] = []
    for first in range(0, len(pairs), _PROMPTS_A_CALL):
        heads, tails = zip(*(_fitted(*pair, room) for pair in pairs[first : first + _PROMPTS_A_CALL]), strict=True)
        # Noise is keyed by a prompt's place in its call, so each call needs a seed of its own.
        with warnings.catch_warnings():
            # Options without effect are told once, and only the user's.
            for name in [".*"] if first else ["seed", *(options.keys() - decoding.keys())]:
                warnings.filterwarnings("ignore", f"{name} has no effect")
            if first:
                warnings.filterwarnings("ignore", "tempered_confidence")
            texts += model.generate(heads, suffixes=tails, seed=(seed + 1_000_003 * first) % 2**32, **options)
        progress(len(texts), len(pairs))
    return [text[: min((text.index(stop) for stop in stops if stop in text), default=None)] for text in texts]


def _fitted(prompt: Sequence[int], suffix: Sequence[int], room: int) -> tuple[list[int], list[int]]:
    suffix = suffix[: max(room - len(prompt), room // 2)]
    return list(prompt[max(0, len(prompt) + len(suffix) - room) :]), list(suffix)
