"""Corpora drawn from a source with exact conditionals, named as in `synthetic:markov:symbols=4:length=15`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from dlmjax.core.errors import UsageError, suggestion
from dlmjax.data.pieces import Piece, key_of
from dlmjax.models.sources import ExactSource, HiddenMarkov, Markov, Recall

_PREFIX = "synthetic:"
_KINDS: dict[str, Any] = {"markov": Markov, "hmm": HiddenMarkov, "recall": Recall}
_GROUP = 1024
_MAX_LENGTH = 1 << 14


@dataclasses.dataclass(frozen=True)
class SyntheticCorpus:
    source: ExactSource
    documents: int = 50_000
    draw: int = 0
    """Another number gives other documents of the same source."""

    def read(self) -> Iterator[Piece]:
        """Yields pairs with no prompt, so that each takes a row of its own: a cut piece has no exact answer."""
        rng = np.random.default_rng(self.draw)
        name = f"{self.source} {self.draw}"
        letters = np.frombuffer(self.source.alphabet.encode(), np.uint8)
        for done in range(0, self.documents, _GROUP):
            for number, document in enumerate(letters[self.source.sample(rng, _GROUP)][: self.documents - done], done):
                # Equal draws are no copies. To hold them out together would change the source's distribution.
                key = key_of(name, str(number))
                yield Piece(document.tobytes().decode(), prompt="", given_keys=(key, key))


def is_synthetic(name: str) -> bool:
    return name.startswith(_PREFIX)


def parse(name: str) -> SyntheticCorpus:
    """Reads a kind, and any options after it.

    >>> parse("synthetic:recall:keys=3:documents=10")
    SyntheticCorpus(source=Recall(pairs=15, keys=3, values=5), documents=10, draw=0)
    """
    kind, *options = name.removeprefix(_PREFIX).split(":")
    if kind not in _KINDS:
        raise UsageError(f"{name}: there is no such source. {suggestion(kind, _KINDS)}")
    own: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(_KINDS[kind])}
    values = own | {"documents": SyntheticCorpus.documents, "draw": 0}
    for key, _, text in (option.partition("=") for option in options):
        if key not in values:
            raise UsageError(f"{name}: there is no option {key!r}. {suggestion(key, values)}")
        is_whole = isinstance(values[key], int)
        if not (text if is_whole else text.replace(".", "", 1)).isdecimal():
            kind = "whole number" if is_whole else "number"
            raise UsageError(f"{name}: write {key}=N, with a {kind} of at least 0.")
        values[key] = int(text) if is_whole else float(text)
    try:
        source = _KINDS[kind](**{key: values.pop(key) for key in own})
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    if not (2 <= source.length <= _MAX_LENGTH and values["documents"]):
        raise UsageError(f"{name}: there must be at least one document, of 2 to {_MAX_LENGTH:,} symbols.")
    return SyntheticCorpus(source, **values)
