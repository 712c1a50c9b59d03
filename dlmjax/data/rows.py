"""Cuts a selection of tokens into fixed rows. They are fixed before shuffling, so any can be read alone."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from dlmjax.core.errors import UsageError
from dlmjax.core.types import Labels
from dlmjax.data.selection import Documents, Selection

_ANSWER_TOKENS = 128


@dataclasses.dataclass(frozen=True)
class RowOptions:
    """See the `data` keys of the same names in docs/configuration.md."""

    seq_len: int
    pack: bool = True
    separate_documents: bool = True
    eos_fill: bool = True
    overlong: Literal["drop", "truncate", "error"] = "drop"


class Row(NamedTuple):
    """One row of a `Batch`, before its prefixes are drawn. Each field is [L]."""

    tokens: np.ndarray
    segments: np.ndarray
    is_prompt: np.ndarray
    is_fill: np.ndarray
    """EOS tokens after a document's own, which pad its row."""
    labels: Labels | None = None
    source: int | None = None
    """Which of a run's sources it comes from, if there are several."""
    rejected: "Row | None" = None
    """The same prompt with a preference's rejected answer."""


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...


class CountedRows(Rows, Protocol):
    overlong: int
    tokens: int
    """Those that the rows hold, without padding."""

    def span(self, index: int) -> tuple[int, int]:
        """Returns where a row's tokens start and stop in the selection's stream, before any truncation."""


class Gaps(NamedTuple):
    """The tokens that each document's prompt goes without, as places in a selection's stream."""

    starts: np.ndarray
    sizes: np.ndarray

    def read(self, selection: Selection, document: int, start: int, stop: int) -> np.ndarray:
        """Reads a document as if the stream closed up over its gap."""
        size = int(self.sizes[document])
        if not size:
            return selection.read(start, stop)
        gap = min(max(start, int(self.starts[document])), stop)
        spans = (start, gap), (gap + size, stop + size)
        return np.concatenate([selection.read(low, high) for low, high in spans if low < high])


def history_gaps(selection: Selection, documents: Documents, options: RowOptions) -> Gaps:
    """Finds the fewest of its oldest exchanges that a chat must lose to fit a row. Its last message always stays."""
    starts, lengths, prompt_lengths = documents
    turns = selection.turns()
    if not len(turns) or options.overlong == "error":
        nothing = np.broadcast_to(0, starts.shape)
        return Gaps(nothing, nothing)
    # A prompt that comes without an answer needs room for one, as much as `dlmjax chat` leaves.
    room = np.where(lengths - prompt_lengths == 1, min(_ANSWER_TOKENS, options.seq_len // 3), 0)
    first = np.minimum(np.searchsorted(turns, starts), len(turns) - 1)
    last = np.searchsorted(turns, starts + prompt_lengths) - 1
    kept = np.minimum(np.searchsorted(turns, turns[first] + lengths + room - options.seq_len), last)
    return Gaps(turns[first], np.where(kept > first, turns[kept] - turns[first], 0))


class PackedRows:
    """Consecutive windows of the stream. A piece that a window cuts counts as a document."""

    overlong = 0
    shortened = 0

    def __init__(self, selection: Selection, options: RowOptions, eos_id: int) -> None:
        self._selection = selection
        self._options = options
        self._eos_id = eos_id
        self.tokens = selection.tokens

    def __len__(self) -> int:
        return -(-self._selection.tokens // self._options.seq_len)

    def span(self, index: int) -> tuple[int, int]:
        length = self._options.seq_len
        return index * length, min((index + 1) * length, self._selection.tokens)

    def __getitem__(self, index: int) -> Row:
        length = self._options.seq_len
        read = self._selection.read(*self.span(index))
        tokens = np.full(length, self._eos_id, np.int32)
        segments = np.zeros(length, np.int32)
        tokens[: len(read)] = read
        segments[: len(read)] = 1
        if self._options.separate_documents:
            # The tokenizer never makes EOS from text, so in running text each one ends a document.
            segments[1 : len(read)] += np.cumsum(read[:-1] == self._eos_id, dtype=np.int32)
        return Row(tokens, segments, np.zeros(length, bool), np.zeros(length, bool))


class DocumentRows:
    """One document a row. Long running text takes several rows, and a long pair goes by `overlong`."""

    def __init__(self, selection: Selection, options: RowOptions, eos_id: int) -> None:
        self._selection = selection
        self._options = options
        self._eos_id = eos_id
        starts, lengths, prompt_lengths = documents = selection.documents()
        self._gaps = history_gaps(selection, documents, options)
        self._documents = Documents(starts, lengths - self._gaps.sizes, prompt_lengths - self._gaps.sizes)
        self.store_documents = selection.store.documents
        rows = -(-self._documents.lengths // options.seq_len)
        self.overlong = int(np.sum(rows > 1)) if selection.store.pairs else 0
        if self.overlong:
            check_overlong(self._documents.lengths, options)
            rows[rows > 1] = options.overlong == "truncate"
        self.shortened = int(np.count_nonzero(self._gaps.sizes[rows > 0]))
        self.tokens = int(np.minimum(self._documents.lengths, rows * options.seq_len).sum())
        self._first_rows = np.concatenate([[0], np.cumsum(rows)])

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    @property
    def prompt_lengths(self) -> set[int]:
        """Those that the rows have."""
        _, sizes, prompt_lengths = (field[np.diff(self._first_rows) > 0] for field in self._documents)
        return set(np.unique(prompt_lengths - lost_tokens(sizes, prompt_lengths, self._options.seq_len)).tolist())

    def openings(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows that open a document, and those documents' numbers in the store."""
        has_row = np.diff(self._first_rows) > 0
        numbers = self._selection.document_numbers(self._documents.starts[has_row])
        return self._first_rows[:-1][has_row][numbers >= 0], numbers[numbers >= 0]

    def opening_tokens(self, rows: np.ndarray) -> int:
        """Counts the tokens in some of the rows that open a document."""
        documents = np.searchsorted(self._first_rows, rows, "right") - 1
        return int(np.minimum(self._documents.lengths[documents], self._options.seq_len).sum())

    def span(self, index: int) -> tuple[int, int]:
        document = np.searchsorted(self._first_rows, index, "right") - 1
        first = int(self._documents.starts[document])
        start = first + int(index - self._first_rows[document]) * self._options.seq_len
        return start, min(start + self._options.seq_len, first + int(self._documents.lengths[document]))

    def __getitem__(self, index: int) -> Row:
        length = self._options.seq_len
        document = np.searchsorted(self._first_rows, index, "right") - 1
        start, size, prompt_length = (int(field[document]) for field in self._documents)
        skipped = int(index - self._first_rows[document]) * length
        if self._selection.store.pairs and size > length:
            skipped = int(lost_tokens(size, prompt_length, length))
            prompt_length -= skipped
        read = self._gaps.read(self._selection, int(document), start + skipped, start + min(size, skipped + length))
        return padded_row(read, prompt_length, self._options, self._eos_id)


def check_overlong(sizes: np.ndarray, options: RowOptions) -> None:
    """Refuses examples of these sizes if `data.overlong` says so, or if it would leave none."""
    count = int(np.sum(sizes > options.seq_len))
    if count and options.overlong == "error":
        raise UsageError(
            f"{count:,} example(s) are longer than data.seq_len={options.seq_len}; the longest has "
            f"{sizes.max()} tokens. Raise it, or set data.overlong to drop or truncate."
        )
    if count == len(sizes) and options.overlong == "drop":
        raise UsageError(
            f"Every pair is longer than data.seq_len={options.seq_len}; the shortest has "
            f"{sizes.min()} tokens. Raise data.seq_len."
        )


def lost_tokens(size: Any, prompt_length: Any, seq_len: int) -> Any:
    """How many a long pair loses of its prompt's start. That goes first, down to half a row, and then the end."""
    return np.maximum(0, np.minimum(size - seq_len, prompt_length - seq_len // 2))


def padded_row(document: np.ndarray, prompt_length: int, options: RowOptions, eos_id: int) -> Row:
    tokens = np.full(options.seq_len, eos_id, np.int32)
    tokens[: len(document)] = document
    columns = np.arange(options.seq_len)
    is_fill = (columns >= len(document)) & options.eos_fill
    return Row(tokens, ((columns < len(document)) | is_fill).astype(np.int32), columns < prompt_length, is_fill)


class JoinedRows:
    """The rows of several sources, one after another."""

    def __init__(self, sources: Sequence[Rows]) -> None:
        self._sources = sources
        self._starts = np.cumsum([0, *map(len, sources)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Row:
        source, row = self.locate(index)
        return self._sources[source][row]

    def locate(self, index: int) -> tuple[int, int]:
        """Returns a row's source, and its number there."""
        source = int(np.searchsorted(self._starts, index, "right")) - 1
        return source, index - int(self._starts[source])


def make_rows(selection: Selection, options: RowOptions, eos_id: int) -> PackedRows | DocumentRows:
    """Packs running text if asked to. A pair always takes a row of its own."""
    if options.pack and not selection.store.pairs:
        return PackedRows(selection, options, eos_id)
    return DocumentRows(selection, options, eos_id)
