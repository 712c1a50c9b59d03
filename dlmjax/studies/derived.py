"""Sets of pairs that are made from other sets, to stand in for a paper's own."""

import collections
import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dlmjax.data.corpus import RawCorpus

Pairs = Iterator[tuple[str, str]]

_SENTENCE_END = re.compile(r'(?<=[.!?])\s+|(?<=[.!?]")\s+(?=[A-Z"])')
_STORY_SENTENCES = 5
_ONE_IN = 20


class Derived(NamedTuple):
    source: str
    make: Callable[[str], Pairs]


def paraphrases(file: str, for_training: bool) -> Pairs:
    """Pairs responses to one prompt: in training each with the next, and otherwise the first with all the rest."""
    groups = collections.defaultdict(list)
    for piece in RawCorpus([file]).pieces():
        groups[piece.prompt].append(piece.text)
    for texts in (list(dict.fromkeys(group)) for group in groups.values()):
        if for_training and len(texts) > 1:
            yield from zip(texts, texts[1:] + texts[:1], strict=True)
        elif not for_training:
            yield from ((texts[0], text) for text in texts[1:])


def stories(file: str, keep: Callable[[int], bool]) -> Pairs:
    """Cuts the stories with a kept number into runs of five sentences, and pairs each run's first with its rest."""
    for number, piece in enumerate(RawCorpus([file]).pieces()):
        sentences = _SENTENCE_END.split(piece.text.strip()) if keep(number) else []
        for first in range(0, len(sentences) - _STORY_SENTENCES + 1, _STORY_SENTENCES):
            yield sentences[first], " " + " ".join(sentences[first + 1 : first + _STORY_SENTENCES])


DERIVED = {
    f"derived/paraphrases.{split}.jsonl": Derived(
        f"seq2seq/e2e.{split}.jsonl.gz", functools.partial(paraphrases, for_training=split == "train")
    )
    for split in ("train", "valid", "test")
} | {
    f"derived/stories.{split}.jsonl": Derived(
        f"text/tinystories.{source}.jsonl.gz", functools.partial(stories, keep=keep)
    )
    for split, source, keep in (
        ("train", "train", lambda number: number % _ONE_IN > 0),
        ("valid", "train", lambda number: number % _ONE_IN == 0),
        ("test", "valid", lambda number: True),
    )
}
