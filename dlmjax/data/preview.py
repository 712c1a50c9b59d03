"""Says which fields were read, and shows an example as the model will see it."""

from collections.abc import Sequence

import numpy as np
from upath import UPath

from dlmjax.data.store import INDEX_DTYPE, Manifest, shard_file
from dlmjax.data.tokenizer import Tokenizer

_SHOWN_CHARACTERS = 300
_TEXT_TOKENS = 1000


def describe_fields(manifests: Sequence[Manifest]) -> list[str]:
    """Returns no line for data that has no fields."""
    read = dict.fromkeys(name for manifest in manifests for name in manifest.fields_read)
    left = dict.fromkeys(name for manifest in manifests for name in manifest.fields_left if name not in read)
    lines = [f"Fields read: {', '.join(map(repr, read))}. Left out: {', '.join(map(repr, left)) or 'none'}."]
    if any(manifest.may_be_misread for manifest in manifests):
        note = (
            "Note: an earlier dlmjax prepared these tokens. It could leave out fields, tool calls and reasoning, and "
            "it took no notice of labels. If the records have those, start a new run on the raw files."
        )
        return [*lines, note] if read else [note]
    return lines if read else []


def describe_example(tokens: np.ndarray, prompt_length: int, tokenizer: Tokenizer) -> str:
    """Shows the tokens up to the first EOS after the prompt."""
    prompt = tokens[:prompt_length].tolist()
    rest = tokens[prompt_length:].tolist()
    if tokenizer.eos_id in rest:
        rest = rest[: rest.index(tokenizer.eos_id) + 1]
    text = _shortened(tokenizer.decode_after(prompt, rest))
    if not prompt:
        return f"First example: {text}"
    return f"First example: the prompt {_shortened(tokenizer.decode(prompt))}, then the response {text}"


def first_document(folder: UPath, manifest: Manifest) -> tuple[np.ndarray, int]:
    """Returns the start of a shard's first document, and its prompt's length. Other shards may not exist yet."""

    def read(suffix: str, dtype: np.dtype, count: int) -> np.ndarray:
        file = shard_file(folder, manifest.shard, manifest.shards, suffix)
        return np.frombuffer(folder.fs.cat_file(file.path, start=0, end=count * dtype.itemsize), dtype)

    end, prompt_length = read("index", INDEX_DTYPE, 1)[0].tolist()
    return read("tokens", np.dtype(manifest.dtype), end if manifest.pairs else min(end, _TEXT_TOKENS)), prompt_length


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return repr(text) if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]!r} ... {text[-half:]!r}"
