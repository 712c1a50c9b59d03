"""The order in which a run reads its sources, as a value that the workdir stores.

A run reads one endless stream of rows. Each stage deals that stream out among the sources, and each source gives the
next row of its own shuffled epochs. So no change of weights or of batch size makes a source repeat a row or miss one.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from grain.experimental import index_shuffle

from dlmjax.data.interleaving import Cascade, Interleaving, Quota, grain_weights, whole_weights
from dlmjax.data.store import digest

_POOL = "pool-"
_SHUFFLE_ROUNDS = 4  # As in Grain's `shuffle`, which ordered the runs of earlier formats.


@dataclasses.dataclass(frozen=True)
class Place:
    """How far a source has been read."""

    rows_read: int
    """Over all its epochs."""
    shuffles: tuple[tuple[int, int], ...]
    """Each is a count of rows read, and the seed that orders the rows from there on."""

    def row_number(self, rows_read: int, size: int) -> int:
        """Returns which of the source's `size` rows comes after `rows_read` others."""
        epoch, position = divmod(rows_read, size)
        # A seed that came within this epoch shuffles only the rows that the one before it had left.
        for first, seed in reversed(self.shuffles):
            start = max(0, first - epoch * size)
            epoch_seed = (seed + epoch) % 2**32
            position = start + index_shuffle(position - start, size - 1 - start, epoch_seed, _SHUFFLE_ROUNDS)
            if start == 0:
                break
        return position


@dataclasses.dataclass(frozen=True)
class Stage:
    first_row: int
    """In the stream."""
    weights: dict[str, int]
    """By the sources' keys. None is 0."""
    rule: Literal["quota", "cascade"]

    @property
    def interleaving(self) -> Interleaving:
        weights = list(self.weights.values())
        return Quota(weights) if self.rule == "quota" else Cascade(weights)


@dataclasses.dataclass(frozen=True)
class Order:
    keys: tuple[str, ...]
    """Of the run's sources. A source has the same key in every run that cuts the same tokens into as many rows."""
    places: dict[str, Place]
    """At the first stage's first row. A fork also keeps those of the sources that it has left out."""
    stages: tuple[Stage, ...]

    @property
    def leaves_pool(self) -> bool:
        """Whether a source is read alone after an earlier format's pool has read some unknown rows of it."""
        pools = {key for key in self.places if key.startswith(_POOL)}
        return bool(pools) and pools.isdisjoint(self.stages[-1].weights)

    def rows_read(self, row: int) -> dict[str, int]:
        """Returns how many rows each source has given before a row of the stream."""
        read = {key: place.rows_read for key, place in self.places.items()}
        ends = [*(stage.first_row for stage in self.stages[1:]), row]
        for stage, end in zip(self.stages, ends, strict=True):
            counts = stage.interleaving.counts(max(0, min(end, row) - stage.first_row))
            for key, count in zip(stage.weights, counts, strict=True):
                read[key] += count
        return read

    def epochs(self, row: int, sizes: Sequence[int]) -> list[float]:
        """Returns how often each source has been read through before a row of the stream."""
        read = self.rows_read(row)
        pooled = read.get(pool_key(self.keys), 0) / sum(sizes)
        return [pooled + read.get(key, 0) / max(size, 1) for key, size in zip(self.keys, sizes, strict=True)]

    def from_stage_at(self, row: int) -> "Order":
        """Keeps only the stage that holds a row."""
        stage = [stage for stage in self.stages if stage.first_row <= row][-1]
        return self.turned_to(stage)

    def turned_to(self, stage: Stage) -> "Order":
        """Returns an order of one stage, in which each source goes on from where this one has it by then."""
        read = self.rows_read(stage.first_row)
        places = {key: dataclasses.replace(place, rows_read=read[key]) for key, place in self.places.items()}
        return Order(self.keys, places, (stage,))

    def reshuffled(self, row: int, seed: int) -> "Order":
        """From a row of the stream on, orders what is left of each source's epoch, and later ones, by a new seed."""
        read = self.rows_read(row)
        seeds = _shuffle_seeds(len(self.places), seed)
        places = {
            key: Place(place.rows_read, (*place.shuffles, (read[key], own)))
            for (key, place), own in zip(self.places.items(), seeds, strict=True)
        }
        return dataclasses.replace(self, places=places)


def stage_of(first_row: int, weights: Mapping[str, float]) -> Stage:
    whole = dict(zip(weights, whole_weights(list(weights.values())), strict=True))
    drawn = {key: weight for key, weight in whole.items() if weight}
    return Stage(first_row, drawn, "quota" if Quota.suits(list(drawn.values())) else "cascade")


def new_order(keys: Sequence[str], weights: Sequence[float], seed: int) -> Order:
    return Order(tuple(keys), first_places(keys, seed), (stage_of(0, dict(zip(keys, weights, strict=True))),))


def earlier_order(keys: Sequence[str], weights: Sequence[float] | None, seed: int) -> Order:
    """The order of workdir formats 1 and 2. Without weights, they shuffled several sources as one pool."""
    places = first_places(keys, seed)
    if len(keys) == 1:
        return new_order(keys, [1], seed)
    if weights is None:
        pool = pool_key(keys)
        return Order(tuple(keys), places | first_places([pool], seed), (stage_of(0, {pool: 1}),))
    return Order(tuple(keys), places, (Stage(0, dict(zip(keys, grain_weights(weights), strict=True)), "cascade"),))


def pool_key(keys: Sequence[str]) -> str:
    return _POOL + digest(list(keys))[:16]


def first_places(keys: Sequence[str], seed: int) -> dict[str, Place]:
    return {key: Place(0, ((0, own),)) for key, own in zip(keys, _shuffle_seeds(len(keys), seed), strict=True)}


def prefix_seed(seed: int) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


def _shuffle_seeds(count: int, seed: int) -> list[int]:
    """Those after the prefixes'."""
    return np.random.SeedSequence(seed).generate_state(1 + count)[1:].tolist()
