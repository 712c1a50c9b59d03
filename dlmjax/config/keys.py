"""What the declaration of a config key says, beside its type."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Binds(enum.Enum):
    """What must stay the same for a run to resume. Each value is the manual's word for it."""

    NOTHING = ""
    VALUE = "fixed"
    ON_OR_OFF = "on or off"
    START = "start"
    PAST = "past"
    WEIGHTS = "model"
    TOKENS = "tokens"


class Group(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


@dataclasses.dataclass(frozen=True)
class Key:
    default: Any = None
    description: str = ""
    binds: Binds = Binds.NOTHING
    hashed: bool = True
    before: Any = ...


def key(default: Any, description: str = "", *, exclude: bool = False, **traits: Any) -> Any:
    """Declares a key, or a group whose keys take its traits unless they give their own.

    Args:
      default: its value where neither the user nor a preset gives one.
      description: its row in the manual.
      exclude: it holds code, so it is never stored.
      **traits: `binds`, a `Binds`; `hashed`, whether it can change a study's results; and, for a key that the first
        release did not have, `before`: the value that gives the behaviour from before the key existed.
    """
    field = Field(default, description=description, exclude=exclude)
    field.metadata.append(_Traits(traits))
    return field


@dataclasses.dataclass(frozen=True)
class _Traits:
    given: dict[str, Any]


def declared_keys(group: type[Group], prefix: str = "", **outer: Any) -> Iterator[tuple[str, Key]]:
    """Yields each dotted key in the order of its declaration."""
    for name, field in group.model_fields.items():
        own = next((note.given for note in field.metadata if isinstance(note, _Traits)), {})
        if isinstance(field.default, Group):
            yield from declared_keys(type(field.default), f"{prefix}{name}.", **outer | own)
        elif field.description or not field.exclude:
            yield prefix + name, Key(field.default, field.description or "", **outer | own)
