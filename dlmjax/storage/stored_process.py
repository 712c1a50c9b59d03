"""Records a process as its name and fields, and finds it again."""

import dataclasses

import pydantic

from dlmjax.core.errors import UsageError, first_line
from dlmjax.processes.base import DEFINED, Process
from dlmjax.processes.choice import Absent, StoredProcess


def store_process(process: Process) -> StoredProcess:
    if isinstance(process, Absent):
        return process.stored
    if not isinstance(process, Process):
        raise UsageError(f"A process must be an instance of a subclass of dlmjax.Process; got {process!r:.60}.")
    kind = type(process)
    declared = {field.name for field in dataclasses.fields(process)}
    annotated = {name for name, hint in vars(kind).get("__annotations__", {}).items() if "ClassVar" not in str(hint)}
    if (vars(process).keys() | annotated) - {"name"} - declared or kind.__hash__ is None:
        raise UsageError(f"A checkpoint records the fields of {kind.__name__}. Make it a @dataclass(frozen=True).")
    try:
        hash(process)
        return StoredProcess(process.name, pydantic.TypeAdapter(kind).dump_python(process, mode="json"))
    except (TypeError, ValueError, pydantic.PydanticUserError) as error:
        raise UsageError(
            f"The fields of {kind.__name__} must be numbers, strings or tuples of them, for a checkpoint to record "
            f"({first_line(error)})."
        ) from None


def restore_process(stored: StoredProcess, given: Process | None = None) -> Process:
    """Takes the one that is given, or else the class of the stored name, if this program has defined one."""
    if given is not None:
        offered = store_process(given)
        if stored.name not in (offered.name, Absent.name):
            raise UsageError(f"This model was trained with the process {stored.name}, and not {offered.name}.")
        return given
    if stored.name not in DEFINED or stored.name == Absent.name:
        return Absent(stored)
    try:
        process = pydantic.TypeAdapter(DEFINED[stored.name]).validate_python(stored.fields)
    except pydantic.ValidationError:
        process = None
    if process is None or stored.fields.keys() - vars(process).keys():
        raise UsageError(f"This model was trained with {stored}, which that class no longer takes. Give its old code.")
    return process
