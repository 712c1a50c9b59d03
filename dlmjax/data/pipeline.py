"""The Grain pipeline. It uses `MapDataset` alone, so any batch is a pure function of the seed and its place."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import grain
import numpy as np

from dlmjax.core.types import Batch
from dlmjax.data.order import Order, new_order, pool_key, prefix_seed
from dlmjax.data.rows import JoinedRows, Row, Rows
from dlmjax.data.splits import PrefixSampler

_ENDLESS = 1 << 62


class RowAddress(NamedTuple):
    source: int
    row: int
    """Among that source's."""
    epoch: int


class OrderedRows:
    """The rows of the sources in an order, from its first stage on."""

    def __init__(self, sources: Sequence[Rows], order: Order) -> None:
        self._sources = sources
        self._order = order
        self._pool = JoinedRows(sources)
        self._pool_key = pool_key(order.keys)
        self._numbers = {key: number for number, key in enumerate(order.keys)}
        self._first_rows = [stage.first_row for stage in order.stages]
        self._stages = [
            (list(stage.weights), stage.interleaving, order.rows_read(stage.first_row)) for stage in order.stages
        ]

    def address(self, row: int) -> RowAddress:
        stage = bisect.bisect_right(self._first_rows, row) - 1
        keys, interleaving, read_before = self._stages[stage]
        chosen, count = interleaving.pick(row - self._first_rows[stage])
        key = keys[chosen]
        rows_read = read_before[key] + count
        is_pooled = key == self._pool_key
        size = len(self._pool if is_pooled else self._sources[self._numbers[key]])
        number = self._order.places[key].row_number(rows_read, size)
        source, number = self._pool.locate(number) if is_pooled else (self._numbers[key], number)
        return RowAddress(source, number, rows_read // size)

    def read(self, row: int) -> Row:
        source, number, _ = self.address(row)
        found = self._sources[source][number]
        return found._replace(source=source) if len(self._sources) > 1 else found

    def stream(self, prefixes: PrefixSampler, seed: int) -> grain.MapDataset[Batch]:
        """Returns the endless stream of rows, each with its prefixes."""
        return grain.MapDataset.range(_ENDLESS).map(self.read).random_map(prefixes.split, seed=prefix_seed(seed))


def row_stream(
    sources: Sequence[Rows], weights: Sequence[float] | None, prefixes: PrefixSampler, seed: int
) -> grain.MapDataset[Batch]:
    """Returns the stream of a new run that has one stage. Without `weights`, an epoch covers each row once."""
    keys = [str(number) for number in range(len(sources))]
    order = new_order(keys, weights or list(map(len, sources)), seed)
    return OrderedRows(sources, order).stream(prefixes, seed)


def batch_at(stream: grain.MapDataset[Batch], first_row: int, batch_size: int) -> Batch:
    return stream[first_row : first_row + batch_size].batch(batch_size)[0]


@contextlib.contextmanager
def batches(
    stream: grain.MapDataset[Batch],
    batch_size: int,
    first_row: int,
    count: int,
    threads: int,
    own: np.ndarray | None = None,
) -> Iterator[Iterator[Batch]]:
    """Yields an iterator over `count` batches, which `threads` threads read ahead of their use.

    With `own`, a batch holds only those of its rows, and the rest are never read.
    """
    rows = stream[first_row : first_row + count * batch_size]
    if own is not None and len(own) < batch_size:
        whole = rows
        stride = batch_size
        batch_size = len(own)
        rows = grain.MapDataset.range(count * len(own)).map(
            lambda index: whole[index // len(own) * stride + int(own[index % len(own)])]
        )
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    iterator = iter(rows.batch(batch_size).to_iter_dataset(options))
    try:
        yield iterator
    finally:
        iterator.close()  # type: ignore[attr-defined]
