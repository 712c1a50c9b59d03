"""Checkpoints. This is the only module that knows Orbax.

A checkpoint is a few named parts, so that weights load without the optimizer. Each part is stored as a flat
table from path to array, so that it does not depend on the classes that held the arrays.
"""

from collections.abc import Mapping
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from etils import epath
from upath import UPath

from dlmjax.errors import UsageError
from dlmjax.parallel import hosts


class CheckpointWriter:
    """Saves in the background. An error surfaces at the next save, or on leaving the `with` block.

    It keeps the newest `keep` checkpoints, or all if that is 0, and those at multiples of `keep_every`.
    On many hosts each writes its own shards, and all must make the same calls.
    """

    def __init__(self, workdir: UPath, keep: int, keep_every: int = 0) -> None:
        policies = ocp.checkpoint_managers
        kept = [policies.LatestN(keep or None), *([policies.EveryNSteps(keep_every)] if keep_every else [])]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(kept),
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(timeout_secs=hosts.limits().stall),
        )
        self._manager = ocp.CheckpointManager(str(workdir / "checkpoints"), options=options)

    def save(self, step: int, parts: Mapping[str, Any]) -> None:
        """Returns once the arrays are copied to the host, so they can then be donated."""
        tables = {name: ocp.args.StandardSave(table) for name, part in parts.items() if (table := _table(part))}
        self._manager.save(step, args=ocp.args.Composite(**tables), force=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._manager.wait_until_finished()
        self._manager.check_for_errors()
        self._manager.close()


def saved_steps(workdir: UPath) -> list[int]:
    """Lists the checkpoints that were completed, oldest first."""
    if not (workdir / "checkpoints").exists():
        return []
    # Orbax would also take a user's copy named keep_100 for step 100.
    steps = set(ocp.utils.checkpoint_steps(str(workdir / "checkpoints")))
    return sorted(step for step in steps if (workdir / "checkpoints" / str(step)).exists())


def choose_step(workdir: UPath, step: int | None) -> int:
    steps = saved_steps(workdir)
    if not steps:
        raise UsageError(f"{workdir} has no checkpoint yet. Train it first, or wait for its first save.")
    if step is not None and step not in steps:
        raise UsageError(f"{workdir} has no checkpoint at step {step}. It has: {', '.join(map(str, steps))}.")
    return steps[-1] if step is None else step


def has_part(workdir: UPath, step: int, name: str) -> bool:
    return (workdir / "checkpoints" / str(step) / name).exists()


def restore_part(workdir: UPath, step: int, name: str, like: Any) -> Any:
    """Reads a part straight into the types and shardings of `like`, whatever mesh it was saved from."""
    wanted, folder = _table(like), workdir / "checkpoints" / str(step) / name
    if not wanted:
        return like
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            stored = ocp.StandardCheckpointHandler().metadata(epath.Path(str(folder))).tree
            shapes = [{key: tuple(array.shape) for key, array in table.items()} for table in (stored, wanted)]
            if odd := sorted({key for key, _ in shapes[0].items() ^ shapes[1].items()}):
                found, needed = (table.get(odd[0], "absent") for table in shapes)
                raise UsageError(f"{folder} does not fit this run: {odd[0]} is {found} there and {needed} here.")
            table = checkpointer.restore(str(folder), wanted)
    except (UsageError, jax.errors.JaxRuntimeError, TimeoutError, ConnectionError):  # Those are not the files' fault.
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        raise UsageError(
            f"Cannot read the checkpoint {folder}: {str(error).splitlines()[0][:200]}. "
            f"If it is damaged, move {folder.parent} out of the workdir to use the one before it."
        ) from error
    return jax.tree.unflatten(jax.tree.structure(like), [table[key] for key in wanted])


def _table(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator=".") or "value": leaf for path, leaf in leaves}
