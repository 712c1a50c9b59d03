"""Deals the rows of a stream out among sources by their weights. Any row's source is found without those before it."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Protocol

_LEAST_BLOCK = 1024
_LEAST_QUOTA_SHARE = 1e-5


class Interleaving(Protocol):
    def counts(self, rows: int) -> list[int]:
        """Returns how many of the first `rows` rows each source gives."""

    def pick(self, row: int) -> tuple[int, int]:
        """Returns a row's source, and how many rows that source has given before it."""


class Quota:
    """Balinski and Young's quota method: after any number of rows, each source is within one row of its share.

    A row goes to the source whose next one is due first, among those that are not ahead of their share. The rule has
    a short memory. Which sources were ahead no longer matters once each has fallen due again, so it can be taken up
    that many rows before the one that is wanted.

    >>> [Quota([3, 1]).pick(row)[0] for row in range(8)], Quota([3, 1]).counts(4 * 10**12)
    ([0, 0, 0, 1, 0, 0, 0, 1], [3000000000000, 1000000000000])
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._weights = weights
        self._total = sum(weights)
        scale = math.lcm(*weights)
        self._periods = [scale // weight for weight in weights]  # Whole numbers, as floats would blur near ties.
        self._memory = self._total // min(weights) + 3
        self._block_size = max(_LEAST_BLOCK, self._memory)
        self._block = functools.lru_cache(maxsize=8)(self._deal_block)

    @staticmethod
    def suits(weights: Sequence[int]) -> bool:
        """The memory is as long as the rarest source's wait, which must not hold a run up."""
        return min(weights) / sum(weights) >= _LEAST_QUOTA_SHARE

    def counts(self, rows: int) -> list[int]:
        start = max(0, rows - self._memory)
        counts = [weight * start // self._total for weight in self._weights]
        for _ in range(start - sum(counts)):  # Any rounding will do.
            counts[self._first_due(counts, start)] += 1
        for row in range(start, rows):
            counts[self._first_due(counts, row + 1)] += 1
        return counts

    def pick(self, row: int) -> tuple[int, int]:
        block, offset = divmod(row, self._block_size)
        return self._block(block)[offset]

    def _deal_block(self, block: int) -> list[tuple[int, int]]:
        first = block * self._block_size
        counts = self.counts(first)
        picks = []
        for row in range(first, first + self._block_size):
            source = self._first_due(counts, row + 1)
            picks.append((source, counts[source]))
            counts[source] += 1
        return picks

    def _first_due(self, counts: Sequence[int], rows: int) -> int:
        """Among the sources that have given less than their share of `rows`."""
        due = (
            ((count + 1) * self._periods[source], source)
            for source, (count, weight) in enumerate(zip(counts, self._weights, strict=True))
            if count * self._total < weight * rows
        )
        return min(due)[1]


class Cascade:
    """Grain's rule: each source takes its share, rounded up, of what those before it leave.

    The roundings add up, so the n-th source may be off by n rows.

    >>> [Cascade([3, 1]).pick(row)[0] for row in range(8)]
    [0, 0, 0, 1, 0, 0, 0, 1]
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._weights = weights

    def counts(self, rows: int) -> list[int]:
        counts = []
        total = sum(self._weights)
        for weight in self._weights:
            left = rows * (total - weight) // total
            counts.append(rows - left)
            rows = left
            total -= weight
        return counts

    def pick(self, row: int) -> tuple[int, int]:
        before = self.counts(row)
        after = self.counts(row + 1)
        source = next(index for index, count in enumerate(before) if after[index] > count)
        return source, before[source]


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Returns the smallest whole numbers that have the ratios of the weights, as those are written.

    >>> whole_weights([0.7, 0.25, 0, 0.05])
    [14, 5, 0, 1]
    """
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    whole = [int(fraction * scale) for fraction in fractions]
    return [weight // math.gcd(*whole) for weight in whole]


def grain_weights(weights: Sequence[float]) -> list[int]:
    """Rounds as Grain's `mix` does, which ordered the runs of workdir formats 1 and 2."""
    scale = 100 / min(weights)
    return [int(weight * scale) for weight in weights]
