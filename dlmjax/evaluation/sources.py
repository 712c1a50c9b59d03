"""Rows of several sources, and the bound of each source beside the pooled one."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

from dlmjax.data.rows import JoinedRows, Rows
from dlmjax.evaluation.likelihood import continuation_bound
from dlmjax.inference.language_model import LanguageModel


class NamedRows(JoinedRows):
    def __init__(self, sources: Sequence[Rows], names: Sequence[str]) -> None:
        super().__init__(sources)
        self.names = names
        self._ends = list(itertools.accumulate(map(len, sources)))

    def source_of(self, index: int) -> str:
        return self.names[bisect.bisect_right(self._ends, index)]


def bound_figures(model: LanguageModel, rows: NamedRows, **protocol: Any) -> dict[str, Any]:
    """Takes the keywords of `continuation_bound`. A source of which no token was scored has None in `by_source`."""
    if len(rows.names) == 1:
        return continuation_bound(model, rows, **protocol).figures()
    figures = continuation_bound(model, rows, source_of=rows.source_of, **protocol).figures()
    return figures | {"by_source": dict.fromkeys(rows.names) | figures["by_source"]}
