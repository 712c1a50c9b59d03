"""Benchmarks with right answers: lm-evaluation-harness's tasks, and code that is run against its tests."""

from dlmjax.evaluation.tasks.reports import TaskReport
from dlmjax.evaluation.tasks.run import run_tasks

__all__ = ["TaskReport", "run_tasks"]
