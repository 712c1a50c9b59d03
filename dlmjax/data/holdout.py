"""The rule that holds documents out for validation, by a hash of their prompt or text.

It needs no tokens and no seed. So a tokenizer can be trained without those documents, and every source, shard and
run holds out the same ones.
"""

import dataclasses
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dlmjax.data.pieces import Piece

KEYS_DTYPE = np.dtype([("prompt", "<u8"), ("record", "<u8"), ("bytes", "<i8")])
"""A document's `Piece.keys`, and the size of its text."""
MAX_SHARE = 0.5

_MAX_BYTES = 20_000_000
_MAX_DOCUMENTS = 10_000
"""Each is a span in the run's record."""
_MANY_ANSWERS = 50
_LONG_BYTES = 10_000
_MOSTLY_DISTINCT = 0.9


class Candidates(NamedTuple):
    """The documents of one source, and the share of them to hold out."""

    keys: np.ndarray
    pairs: bool
    share: float

    @property
    def capped_share(self) -> float:
        size = max(1, int(self.keys["bytes"].sum()))
        return min(self.share, _MAX_BYTES / size, _MAX_DOCUMENTS / max(1, len(self.keys)))


@dataclasses.dataclass(frozen=True)
class Holdout:
    """What is held out of all the sources of a run."""

    common_prompts: np.ndarray
    """These have too much of a source to lose, as "Write a story" may. Their records are held out one by one."""
    whole: np.ndarray
    """The keys of the documents that are held out."""
    long: np.ndarray
    """The keys of those that are too much of a source to lose, and give only their ends."""
    end_share: float

    def held_bytes(self, keys: np.ndarray) -> np.ndarray:
        """Returns how much of the end of each document is held out, or -1 for all of it."""
        units = _units(keys, self.common_prompts)
        held = np.where(np.isin(units, self.whole), -1, 0)
        is_long = np.isin(units, self.long)
        held[is_long] = np.maximum(1, self.end_share * keys["bytes"][is_long])
        return held


def choose_holdout(sources: Sequence[Candidates]) -> Holdout:
    """Holds out the keys that lie in the lowest share of all keys, and at least one of each source."""
    common = _joined(_common_prompts(source.keys) for source in sources if source.pairs)
    splitting = [source for source in sources if source.share and len(source.keys)]
    long = _joined(_long_documents(source.keys) for source in splitting if not source.pairs)
    whole = []
    end_share = MAX_SHARE
    for source in splitting:
        share = source.capped_share
        units = _units(source.keys, common)
        is_long = np.isin(units, long)
        is_chosen = units < share * 2.0**64
        if is_long.any():
            end_share = min(end_share, share)
        elif not is_chosen.any() or (is_chosen.all() and share < 1):
            is_chosen = units == units.min()
        whole.append(units[is_chosen & ~is_long])
    return Holdout(common, _joined(whole), long, end_share)


def is_part_of(keys: np.ndarray, run: np.ndarray) -> bool:
    """Whether `run` was copied out of `keys`. Independent samples may share the documents of a source that repeats.

    >>> [is_part_of(np.array(keys), np.array([3, 1])) for keys in ([1, 2, 3], [1, 3, 3, 2], [1, 3, 1, 2])]
    [True, False, True]
    """
    if not (len(run) and np.isin(run, keys).all()):
        return False
    if len(np.unique(keys)) >= _MOSTLY_DISTINCT * len(keys):
        return True
    starts = np.flatnonzero(keys[: max(0, len(keys) - len(run) + 1)] == run[0])
    for offset, key in enumerate(run):
        starts = starts[keys[starts + offset] == key]
        if not len(starts):
            break
    return bool(len(starts))


class KeyTally:
    """Turns pieces into a row of `KEYS_DTYPE` for each document."""

    def __init__(self) -> None:
        self._rows = bytearray()
        self._keys: tuple[int, int] | None = None
        self._size = 0

    def add(self, piece: Piece) -> None:
        self._keys = self._keys or piece.keys
        self._size += piece.size
        if piece.ends_document:
            self._rows += struct.pack("<QQq", *self._keys, self._size)
            self._keys = None
            self._size = 0

    def take(self) -> np.ndarray:
        """Returns the documents that have ended since the last call."""
        rows, self._rows = self._rows, bytearray()
        return np.frombuffer(rows, KEYS_DTYPE)


def _units(keys: np.ndarray, common_prompts: np.ndarray) -> np.ndarray:
    if not len(common_prompts):
        return keys["prompt"]
    return np.where(np.isin(keys["prompt"], common_prompts), keys["record"], keys["prompt"])


def _common_prompts(keys: np.ndarray) -> np.ndarray:
    prompts, counts = np.unique(keys["prompt"], return_counts=True)
    return prompts[counts > _too_much(len(keys), _MANY_ANSWERS)]


def _long_documents(keys: np.ndarray) -> np.ndarray:
    limit = min(_too_much(int(keys["bytes"].sum()), _LONG_BYTES), _MAX_BYTES)
    return keys["prompt"][keys["bytes"] > limit]


def _too_much(total: int, floor: int) -> float:
    """A tenth of a source. A small one can spare up to half."""
    return max(total / 10, min(floor, total / 2))


def _joined(keys: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *keys]))
