"""The tasks of `dlmjax eval`, with what is recorded of each, and the file of their items."""

import argparse
import json
from collections.abc import Callable, Mapping
from typing import Any

from dlmjax.cli.common import given, without_nan

_ITEMS_FORMAT_VERSION = 1


class Tasks:
    """A measure. Of a sweep or of several checkpoints, the file gathers the items of every call."""

    def __init__(self, args: argparse.Namespace, progress: Callable[[int, int], None]) -> None:
        self._names = args.tasks
        self._options = given(args, ("data_dir", "allow_code", "fewshot", "chat", "samples", "draws", "limit"))
        self._progress = progress
        self._file = args.save_items
        self._lines: list[str] = []

    def __call__(self, model: Any, decoding: dict[str, Any]) -> dict[str, Any]:
        from dlmjax.evaluation.tasks import TaskReport, run_tasks

        reports: list[TaskReport] = []
        options = self._options | decoding
        figures = run_tasks(model, self._names, progress=self._progress, on_task=reports.append, **options)
        if self._file:
            labels = {"step": model.origin.step, "decoding": decoding, "format_version": _ITEMS_FORMAT_VERSION}
            items = ({"task": report.name} | item | labels for report in reports for item in report.items)
            self._lines += [json.dumps(without_nan(item), ensure_ascii=False) + "\n" for item in items]
            self._save()
        return figures | {"by_task": {report.name: report.summary() for report in reports}}

    def _save(self) -> None:
        from dlmjax.core.paths import as_path, write_whole
        from dlmjax.parallel import hosts

        if hosts.is_leader():
            # Half a surrogate pair, which a data set may hold, becomes its JSON escape.
            write_whole(as_path(self._file), "".join(self._lines).encode(errors="backslashreplace"))


def task_lines(by_task: Mapping[str, Mapping[str, Any]]) -> list[str]:
    lines = []
    for name, task in by_task.items():
        parts = [f"version {task['version']}", f"{task['fewshot']}-shot", f"{task['items']:,} item(s)"]
        if task["prompts_cut"]:
            parts.append(f"{task['prompts_cut']:,} with a prompt that was cut")
        if task["too_long"]:
            parts.append(f"{len(task['too_long']):,} with an answer longer than the context")
        lines.append(f"{name}: {', '.join(parts)}")
    return lines
