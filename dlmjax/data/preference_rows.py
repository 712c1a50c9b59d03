"""The rows of a store of preferences, whose documents each hold a prompt and two answers."""

import copy
from typing import Self

import numpy as np

from dlmjax.core.errors import UsageError
from dlmjax.data.rows import Gaps, Row, RowOptions, check_overlong, history_gaps, lost_tokens, padded_row
from dlmjax.data.selection import Documents, Selection

_TOKENS_A_READ = 1 << 24


class PreferenceRows:
    """Each row is a prompt with its chosen answer, so any objective can train on them, and any bound score them.

    A preference is too long if either of its answers is. One whose answers differ only past the row's end teaches
    nothing, and is left out unless the run `keeps_ties`.
    """

    def __init__(self, selection: Selection, options: RowOptions, eos_id: int, keeps_ties: bool = False) -> None:
        self._selection = selection
        self._options = options
        self._eos_id = eos_id
        self._has_rejected = False
        starts, lengths, prompts = selection.documents()
        ends = _places_of(eos_id, selection) + 1
        chosen = ends[np.searchsorted(ends, starts + prompts, "right")] - starts - prompts
        rejected = lengths - prompts - chosen
        longer = np.maximum(chosen, rejected)
        gaps = history_gaps(selection, Documents(starts, prompts + longer, prompts), options)
        prompts = prompts - gaps.sizes
        sizes = prompts + longer
        check_overlong(sizes, options)
        self.overlong = int(np.sum(sizes > options.seq_len))
        is_kept = (sizes <= options.seq_len) | (options.overlong == "truncate")
        lost = lost_tokens(sizes, prompts, options.seq_len)
        room = options.seq_len - (prompts - lost)
        answers = starts + prompts + gaps.sizes
        self.ties = 0
        for cut in np.flatnonzero(is_kept & (np.minimum(chosen, rejected) > room) & (not keeps_ties)):
            both = selection.read(answers[cut], answers[cut] + chosen[cut] + room[cut])
            if np.array_equal(both[: room[cut]], both[chosen[cut] :]):
                is_kept[cut] = False
                self.ties += 1
        if self.ties and not is_kept.any():
            raise UsageError(
                f"All {self.ties:,} preference(s) are left out, as their two answers are the same once truncated to "
                f"data.seq_len={options.seq_len}. Raise it."
            )
        self._gaps = Gaps(gaps.starts[is_kept], gaps.sizes[is_kept])
        self.shortened = int(np.count_nonzero(self._gaps.sizes))
        self._documents = np.stack([starts + lost, prompts - lost, chosen, rejected], axis=1)[is_kept]
        self.tokens = int(np.minimum(prompts - lost + chosen, options.seq_len)[is_kept].sum())

    def with_rejected(self) -> Self:
        """Returns the same rows, each with its `rejected` one."""
        rows = copy.copy(self)
        rows._has_rejected = True
        return rows

    @property
    def prompt_lengths(self) -> set[int]:
        return set(np.unique(self._documents[:, 1]).tolist())

    def __len__(self) -> int:
        return len(self._documents)

    def span(self, index: int) -> tuple[int, int]:
        start, *sizes = self._documents[index].tolist()
        return start, start + sum(sizes)

    def __getitem__(self, index: int) -> Row:
        _, prompt_length, chosen_length, _ = self._documents[index].tolist()
        read = self._gaps.read(self._selection, index, *self.span(index))
        prompt, chosen, rejected = np.split(read, [prompt_length, prompt_length + chosen_length])
        row = self._row(prompt, chosen)
        return row._replace(rejected=self._row(prompt, rejected)) if self._has_rejected else row

    def _row(self, prompt: np.ndarray, answer: np.ndarray) -> Row:
        document = np.concatenate([prompt, answer])[: self._options.seq_len]
        return padded_row(document, len(prompt), self._options, self._eos_id)


def _places_of(token: int, selection: Selection) -> np.ndarray:
    starts = range(0, selection.tokens, _TOKENS_A_READ)
    parts = (selection.read(start, min(start + _TOKENS_A_READ, selection.tokens)) for start in starts)
    return np.concatenate([start + np.flatnonzero(part == token) for start, part in zip(starts, parts, strict=True)])
