"""Measures the checkpoints of a run in turn. They have one shape, so they share what is compiled for the first."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.sharding import Mesh

from dlmjax.core.errors import UsageError
from dlmjax.display.console import Terminal
from dlmjax.inference.language_model import LanguageModel
from dlmjax.inference.loading import load_stored
from dlmjax.storage.stored_model import StoredModel
from dlmjax.storage.workdir.checkpoints import DamagedCheckpoint


def over_checkpoints(
    checkpoints: Sequence[StoredModel],
    measure: Callable[[LanguageModel], dict[str, Any]],
    dtype: str | None,
    mesh: Mesh | None,
    terminal: Terminal,
) -> dict[str, Any]:
    """Holds one checkpoint's weights at a time. One that is damaged, or that its run has since deleted, is skipped."""
    measured = []
    unreadable = []
    for number, stored in enumerate(checkpoints, 1):
        terminal.say(f"Step {stored.step:,}, checkpoint {number} of {len(checkpoints)}")
        try:
            measured.append({"step": stored.step} | measure(load_stored(stored, dtype, mesh)))
        except DamagedCheckpoint as damage:
            terminal.say(f"Warning: {damage.finding} It is left out.")
            unreadable.append(stored.step)
    if not measured:
        raise UsageError(f"None of those checkpoints of {checkpoints[0].folder} can be read. Restore them from a copy.")
    return {"checkpoints": measured, "unreadable_steps": unreadable}
