"""Notices when most of a model's outputs are empty, repeat themselves or never end."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from dlmjax.processes import Process
from dlmjax.sampling import Sample

_FLAGS = {
    "eos_penalty": "another --eos-penalty",
    "eos_last": "--eos-last",
    "suppress_eos": "--suppress-eos",
    "temperature": "a higher --temperature",
    "max_new_tokens": "a higher --max-new-tokens",
}


def output_warnings(samples: Sequence[Sample], process: Process, should_end: bool) -> list[str]:
    """Says how many have each fault that over half of them have, and which of the process's flags to try."""
    empty = sum(not sample.text.strip() for sample in samples)
    # Words show a loop in prose, and tokens one in text that has no spaces.
    looping = sum(_repeats(sample.text.split(), 3) or _repeats(sample.tokens, 8) for sample in samples)
    endless = sum(should_end and sample.finish_reason == "length" for sample in samples)
    warnings = []
    for count, fault, options in (
        (empty, "are empty", ("eos_penalty", "eos_last", "suppress_eos")),
        (looping, "repeat themselves", ("temperature",)),
        (endless, "never end: they reach the limit of new tokens", ("max_new_tokens", "eos_penalty")),
    ):
        if count > len(samples) / 2:
            flags = process.known(**{name: _FLAGS[name] for name in options}).values()
            advice = " or ".join([*flags, "longer training"])
            warnings.append(f"Warning: {count:,} of {len(samples):,} outputs {fault}. Try {advice}.")
    return warnings


def may_end(decoding: Mapping[str, Any]) -> bool:
    """Whether these arguments of `generate` leave it to the model where an output ends."""
    fills_gaps = any(map(len, decoding.get("suffixes") or ()))
    return not (fills_gaps or decoding.get("suppress_eos") or decoding.get("stop_at_eos") is False)


def _repeats(items: Sequence[Hashable], n: int) -> bool:
    """Whether over half of the n-grams have come before."""
    grams = [tuple(items[start : start + n]) for start in range(len(items) - n + 1)]
    return len(set(grams)) < len(grams) / 2
