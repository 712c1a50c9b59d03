"""The record behind each row that is rewarded. A tokenizer may respell a text, and a store keeps no other column."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from dlmjax.core.errors import UsageError
from dlmjax.data.corpora import Corpora
from dlmjax.data.corpus import RawCorpus
from dlmjax.data.datasets import Source
from dlmjax.data.encoding import encode_pieces
from dlmjax.data.fields import Fields
from dlmjax.data.pieces import Piece, ReadOptions
from dlmjax.data.selection import Selection
from dlmjax.data.tasks.names import is_task, validation_of
from dlmjax.data.tokenizer import Tokenizer
from dlmjax.training.rewards import Problem

_GAP_IN_NUMBER = re.compile(r"(?<=\d[.,]) (?=\d)|(?<=-)(?<![\d)] -) (?=\d)")


@dataclasses.dataclass(frozen=True)
class Texts:
    """Turns tokens into what a reward reads."""

    tokenizer: Tokenizer
    end_ids: tuple[int, ...]
    slack_id: int | None
    around_message: tuple[str, str]
    """What a chat template puts before a user's message, and after it."""

    def prompt(self, ids: np.ndarray) -> str:
        """One message comes without the template, and a longer conversation as the model sees it."""
        text = self.tokenizer.decode(ids.tolist())
        before, after = self.around_message
        if not (text.startswith(before) and text.endswith(after)):
            return text
        message = text[len(before) : len(text) - len(after)]
        return text if after.strip() and after.rstrip() in message else message

    def answer(self, prompt: np.ndarray, ids: np.ndarray) -> str:
        words = itertools.takewhile(lambda token: token not in self.end_ids, ids.tolist())
        text = self.tokenizer.decode_after(prompt.tolist(), [token for token in words if token != self.slack_id])
        return _GAP_IN_NUMBER.sub("", text) if self._splits_numbers else text

    @functools.cached_property
    def _splits_numbers(self) -> bool:
        """WordPiece has the same tokens for "3.5" and "3. 5", and decodes them to the second."""
        return "3. 5" in self.tokenizer.decode(self.tokenizer.encode("3.5"))


@dataclasses.dataclass(frozen=True)
class Problems(Sequence[Problem]):
    """One for each row of a source. Without the records of its store's documents, the rows are decoded."""

    rows: Any
    selection: Selection
    records: Sequence[Problem] | None
    texts: Texts

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if index >= len(self):
            raise IndexError(index)
        document = self.selection.documents_in(*self.rows.span(index))[0]
        if self.records is not None:
            return self.records[document]
        row = self.rows[index]
        prompt, response = np.split(row.tokens, [int(row.is_prompt.sum())])
        return Problem(self.texts.prompt(prompt), self.texts.answer(prompt, response), place=f"document {document + 1}")


def read_problems(
    train: Sequence[Source], valid: Sequence[Source], corpora: Corpora, holdout: float, texts: Texts
) -> tuple[list[Problems], list[Problems]]:
    """Returns those of each training source, and of each validation source. All are held in memory."""
    by_store: dict[int, list[Problem] | None] = {}

    def problems(source: Source, rows: Any, selection: Selection) -> Problems:
        key = id(selection.store)
        if key not in by_store:
            by_store[key] = _records(source, selection, texts.tokenizer) if isinstance(source, RawCorpus) else None
        return Problems(rows, selection, by_store[key], texts)

    def held_out_of(source: Source) -> Source:
        name = validation_of(source.name, holdout) if isinstance(source, RawCorpus) else None
        return RawCorpus([name]) if name else source

    training = list(map(problems, train, corpora.train, corpora.selections))
    return training, list(map(problems, valid or map(held_out_of, train), corpora.held_out_rows, corpora.held_out))


class _WithColumns:
    """Reading options under which each piece carries its whole record, as it would carry labels."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options

    def __getattr__(self, name: str) -> Any:
        return getattr(self._options, name)

    def match(self, fields: Sequence[str], place: str) -> Fields:
        return self._options.match(fields, place)._replace(labels={field: field for field in fields})


def _records(corpus: RawCorpus, selection: Selection, tokenizer: Tokenizer) -> list[Problem] | None:
    if is_task(corpus.name):  # It has no other column, and may take minutes to generate again.
        first = next(corpus.pieces()).prompt or ""
        if tokenizer.decode(tokenizer.encode(first)) == first:
            return None
    corpus.options = cast(ReadOptions, _WithColumns(corpus.options))
    pieces = list(corpus.pieces())

    def is_encoded(piece: Piece) -> bool:
        return any(len(part.documents) for part in encode_pieces(corpus, [piece], tokenizer, lambda fault: None))

    if len(pieces) != selection.store.documents:
        pieces = list(filter(is_encoded, pieces))
    if len(pieces) != selection.store.documents:
        raise UsageError(f"{corpus.name} no longer holds the records that were tokenized. Restore it as it was.")
    return list(map(_problem, pieces))


def _problem(piece: Piece) -> Problem:
    messages = piece.earlier_turns or ()
    prompt = messages[-1]["content"] if piece.prompt is None else piece.prompt
    return Problem(prompt, piece.text, piece.record or {}, messages, piece.place)
