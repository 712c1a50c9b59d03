"""Reads the `attributes` and `spans` of records, and puts them beside their rows for a classifier."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pydantic

from dlmjax.core.errors import UsageError
from dlmjax.core.types import Labels
from dlmjax.data.corpus import RawCorpus
from dlmjax.data.datasets import Source
from dlmjax.data.pieces import Piece
from dlmjax.data.rows import DocumentRows, Row
from dlmjax.data.tokenizer import Tokenizer

_FORMAT = 'Write "attributes": {"NAME": "VALUE"} and "spans": [[START, STOP, "LABEL"]], counting characters.'


class _Fields(pydantic.BaseModel):
    attributes: dict[str, str | int | bool | None] | None = None
    spans: list[tuple[int, int, str]] | None = None


class DocumentLabels(NamedTuple):
    attributes: tuple[str, ...]
    """Each is NAME=VALUE."""
    spans: tuple[tuple[str, int, int], ...]
    """Each is a label, and where it starts and stops among the tokens of the text or response."""


@dataclasses.dataclass(frozen=True)
class LabelSet:
    by_source: Sequence[Sequence[DocumentLabels]]
    """For every document of each training source, and then of each validation source."""
    attributes: tuple[str, ...]
    spans: tuple[str, ...]
    most_spans: int


def read_labels(train: Sequence[Source], valid: Sequence[Source], tokenizer: Tokenizer) -> LabelSet:
    """The labels to learn are those of the training data. All are held in memory."""
    by_source = []
    for source in (*train, *valid):
        if not isinstance(source, RawCorpus):
            raise UsageError(f"{source.folder} is a token store, which keeps no labels. Give the raw records.")
        by_source.append(list(_read(source, tokenizer)))
    seen = [document for documents in by_source[: len(train)] for document in documents]
    attributes = sorted({name for document in seen for name in document.attributes})
    spans = sorted({span[0] for document in seen for span in document.spans})
    if not attributes and not spans:
        raise UsageError(f"No record of data.train has a label for the classifier to learn. {_FORMAT}")
    most = max(len(document.spans) for documents in by_source for document in documents)
    return LabelSet(by_source, tuple(attributes), tuple(spans), max(most, 1))


class LabelledRows:
    """The rows that open a document. A span that its row cuts off is left out."""

    def __init__(self, rows: DocumentRows, documents: Sequence[DocumentLabels], known: LabelSet) -> None:
        self._rows = rows
        self._documents = documents
        self._known = known
        self._indices, self._owners = rows.openings()
        self.tokens = rows.opening_tokens(self._indices)
        self.overlong = rows.overlong
        self._ids = {name: index for names in (known.attributes, known.spans) for index, name in enumerate(names)}

    def __len__(self) -> int:
        return len(self._indices)

    def span(self, index: int) -> tuple[int, int]:
        return self._rows.span(self._indices[index])

    def __getitem__(self, index: int) -> Row:
        row = self._rows[self._indices[index]]
        document = self._documents[self._owners[index]]
        attributes = np.zeros(len(self._known.attributes), bool)
        attributes[[self._ids[name] for name in document.attributes if name in self._ids]] = True
        room = np.sum(~row.is_prompt)
        spans = np.zeros((self._known.most_spans, 3), np.int32)
        for at, (label, start, stop) in enumerate(document.spans):
            if stop <= room and label in self._ids:
                spans[at] = self._ids[label], start, stop
        return row._replace(labels=Labels(attributes, spans))  # type: ignore[arg-type]


def _read(corpus: RawCorpus, tokenizer: Tokenizer) -> Iterator[DocumentLabels]:
    for piece in corpus.pieces():
        if not piece.ends_document:
            raise UsageError(f"{piece.place or corpus.name}: a labelled text must be short enough for a row.")
        fields = _checked(piece)
        is_templated = piece.earlier_turns or (
            piece.is_example and tokenizer.chat_template and corpus.options.chat_template
        )
        if fields.spans and is_templated:
            raise UsageError(
                f"{piece.place}: a chat template moves spans. Give text, or pairs with data.chat_template=False."
            )
        attributes = (f"{name}={value}" for name, value in (fields.attributes or {}).items() if value is not None)
        spans = ((label, *tokenizer.token_span(piece.text, start, stop)) for start, stop, label in fields.spans or [])
        yield DocumentLabels(tuple(attributes), tuple(dict.fromkeys(spans)))


def _checked(piece: Piece) -> _Fields:
    try:
        fields = _Fields.model_validate(piece.record or {})
    except pydantic.ValidationError as error:
        raise UsageError(f"{piece.place}: its {error.errors()[0]['loc'][0]} cannot be read. {_FORMAT}") from None
    for start, stop, label in fields.spans or []:
        if not 0 <= start < stop <= len(piece.text) or "=" in label:
            raise UsageError(
                f"{piece.place}: the span {[start, stop, label]} must lie within the text's {len(piece.text)} "
                "characters, and have no '=' in its label."
            )
    return fields
