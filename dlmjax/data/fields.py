"""Finds the fields of a record that hold its text, its pair or its chat, in whatever case they are spelt."""

import decimal
import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dlmjax.core.errors import UsageError
from dlmjax.data.text import NOT_TEXT, BadRecord

ROLES = ("text", "prompt", "context", "response", "messages", "rejected")

_LABELS = ("attributes", "spans")
_USUAL_KINDS = (
    {"messages": "messages"},
    {"messages": "conversations"},
    {"prompt": "prompt", "response": "response"},
    {"prompt": "prompt", "response": "completion"},
    {"prompt": "question", "response": "answer"},
    {"prompt": "instruction", "response": "response"},
    {"prompt": "instruction", "response": "output"},
    {"text": "text"},  # After those, as sets of pairs often carry a rendered copy of each under this name.
)
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs")
_RESPONSES = ("response", "completion", "output", "solution", "answer", "answers", "target", "targets")
_PREFERENCES = (
    *({"prompt": prompt, "response": "chosen", "rejected": "rejected"} for prompt in _PROMPTS),
    {"response": "chosen", "rejected": "rejected"},
)
_USUAL_PREFERENCE = {"prompt": "prompt", "response": "chosen", "rejected": "rejected"}
_EARLIER_KINDS = (
    *_USUAL_KINDS,
    {"messages": "conversation"},
    *({"prompt": prompt, "response": response} for prompt, response in itertools.product(_PROMPTS, _RESPONSES)),
    *_PREFERENCES,
)
_CHAT_PREFERENCES = tuple(
    {"messages": chat, "response": "chosen", "rejected": "rejected"}
    for chat in ("messages", "conversations", "conversation")
)
_PAIRED_CHATS = {"response": "chosen_messages", "rejected": "rejected_messages"}
_KINDS = (*_CHAT_PREFERENCES, *_USUAL_KINDS[:-1], _USUAL_PREFERENCE, *_EARLIER_KINDS, _PAIRED_CHATS)
_PREFERENCE_KINDS = (*_PREFERENCES[:-1], *_KINDS)
"""A prompt of its own goes before a conversation, once the preference is asked for."""
_PROMPTS_ALONE = tuple({"prompt": prompt} for prompt in _PROMPTS)
_COMPANIONS = {
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "label": ("label", "kto_tag", "weight"),
    "calls": ("tool_calls",),
    "response": ("response", "completion"),
}


class Fields(NamedTuple):
    """What is made of a record's fields."""

    by_role: Mapping[str, str]
    """Beside `ROLES` there are `system`, `history`, `tools`, `calls`, `label`, and `input`, a second context."""
    labels: Mapping[str, str]
    left: tuple[str, ...]
    is_earlier: bool = False
    """See `ReadOptions.is_earlier`."""

    def without(self, *roles: str) -> "Fields":
        kept = {role: field for role, field in self.by_role.items() if role not in roles}
        return self._replace(
            by_role=kept, left=(*self.left, *(self.by_role[role] for role in roles if role in self.by_role))
        )


def find_field(fields: Sequence[str], name: str, place: str) -> str | None:
    """Returns the one field that is spelt as `name` is, or else the one that differs only in case or outer spaces."""
    found = [field for field in fields if field == name] or [field for field in fields if _fold(field) == _fold(name)]
    if len(found) > 1:
        raise BadRecord(f"{place}: any of the fields {found} may be {name!r}. Rename all but one.")
    return next(iter(found), None)


def match_fields(
    fields: Sequence[str], place: str, named: tuple[tuple[str, str], ...], prompts_alone: bool, is_earlier: bool
) -> Fields:
    """Gives a record's fields their roles, by the first kind of record that it fits. `named` roles narrow the kinds."""
    try:
        # A file's records mostly have the same fields. Those of a freak are not worth remembering.
        match = _remembered if sum(map(len, fields)) < 4096 else _match
        return match(tuple(fields), named, prompts_alone, is_earlier)
    except BadRecord as fault:
        raise BadRecord(f"{place}{fault}", *fault.options[:-1]) from None


def string_field(record: Mapping[str, Any], field: str, place: str) -> str:
    value = record[field]
    if not isinstance(value, str):
        found = "null or empty" if value is None else f"of type {type(value).__name__}"
        raise BadRecord(f"{place}: the field {field!r} is {found}, not text. Fix or remove the record.")
    if not value.isascii() and NOT_TEXT.search(value):
        raise BadRecord(f"{place}: the field {field!r} holds half a surrogate pair. Fix or remove the record.")
    return value


def pair_field(record: Mapping[str, Any], field: str, place: str) -> str:
    """A part of a pair may also be a number or a truth value, which is spelt as in JSON."""
    value = record[field]
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    return str(value) if isinstance(value, decimal.Decimal) else string_field(record, field, place)


def is_empty(value: Any) -> bool:
    """pandas writes NaN for null."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def optional_field(record: Mapping[str, Any], field: str, place: str) -> str:
    """A list is of passages."""
    value = record[field]
    if is_empty(value):
        return ""
    if isinstance(value, Mapping):
        raise BadRecord(
            f"{place}: the field {field!r} is an object, not text. To leave it out, name the others with "
            "--prompt-field and --response-field (data.*_field keys)."
        )
    passages = value if isinstance(value, list) else [value]
    return "\n\n".join(pair_field({field: passage}, field, place) for passage in passages)


def response_field(record: Mapping[str, Any], field: str, place: str) -> str:
    """Of several `answers`, in a list or as SQuAD has them, the first is taken."""
    if _fold(field) != "answers":
        return pair_field(record, field, place)
    answers = record[field].get("text") if isinstance(record[field], Mapping) else record[field]
    return pair_field({field: next(iter(answers), None) if isinstance(answers, list) else answers}, field, place)


def _match(
    fields: tuple[str, ...], named_roles: tuple[tuple[str, str], ...], prompts_alone: bool, is_earlier: bool
) -> Fields:
    named = dict(named_roles)
    present = set(map(_fold, fields))
    kinds = _EARLIER_KINDS if is_earlier else _PREFERENCE_KINDS if "rejected" in named else _KINDS
    if prompts_alone:
        kinds = (*(kind for kind in kinds if "text" not in kind), *_PROMPTS_ALONE)
    kind = next((kind for kind in _narrowed(kinds, named) if _has(present, kind)), None)
    if kind is None:
        usual = _narrowed(_usual_kinds(named, prompts_alone), named)[::-1]
        wanted = dict.fromkeys(" with ".join(map(repr, kind.values())) for kind in usual)
        raise BadRecord(
            f": there is no field {', nor '.join(wanted)}; its fields are {[field[:40] for field in fields[:20]]}. "
            "Name yours with --text-field, --messages-field, or --prompt-field and --response-field "
            "(data.*_field keys)."
        )
    by_role = _found(fields, _companions(kind, named, present, is_earlier) | kind)
    labels = _found(fields, dict(zip(_LABELS, _LABELS, strict=True)))
    return Fields(by_role, labels, tuple(field for field in fields if field not in by_role.values()), is_earlier)


def _usual_kinds(named: Mapping[str, str], prompts_alone: bool) -> Sequence[dict[str, str]]:
    """Those that a message offers."""
    if "rejected" in named:
        return [_USUAL_PREFERENCE]
    if prompts_alone:
        return [*(kind for kind in _USUAL_KINDS if "text" not in kind), {"prompt": "prompt"}]
    return _USUAL_KINDS


def _narrowed(kinds: Sequence[dict[str, str]], named: dict[str, str]) -> list[dict[str, str]]:
    fitting = [
        kind | named for kind in kinds if named.keys() <= kind.keys() | ({"context"} if "prompt" in kind else set())
    ]
    if not fitting:
        raise UsageError(
            f"The fields named for {' and '.join(named)} belong to different kinds of record. Name one kind's."
        )
    return fitting


def _has(present: set[str], kind: Mapping[str, str]) -> bool:
    return present.issuperset(map(_fold, kind.values()))


def _companions(
    kind: Mapping[str, str], named: Mapping[str, str], present: set[str], is_earlier: bool
) -> dict[str, str]:
    """Returns the fields that are read too if they are there. To name a whole pair is to want only its label."""
    is_named = {"prompt", "response"} <= named.keys()
    if "text" in kind or (is_named and is_earlier):
        return {}
    roles = [] if is_named else ["system"] if is_earlier else ["system", "history", "tools"]
    has_one_answer = "response" in kind and "rejected" not in kind
    if not is_earlier and (has_one_answer or "messages" in kind):
        roles.append("label")
    if not (is_earlier or is_named):
        roles += ["calls"] if has_one_answer else ["response"] if kind.keys() == {"messages"} else []
    companions = {role: name for role in roles for name in reversed(_COMPANIONS[role]) if name in present}
    # A prompt beside an instruction was made from it, and has the context already.
    is_rendered = kind.get("prompt") == "prompt" and "instruction" in present
    if "prompt" in kind and "context" not in named and not (is_rendered or is_named):
        companions |= {"context": "context", "input": "input"}
    taken = set(map(_fold, kind.values()))
    return {role: name for role, name in companions.items() if name not in taken}


def _found(fields: Sequence[str], names: Mapping[str, str]) -> dict[str, str]:
    found = {role: find_field(fields, name, "") for role, name in names.items()}
    return {role: field for role, field in found.items() if field}


_remembered = functools.lru_cache(maxsize=256)(_match)


def _fold(name: str) -> str:
    return name.strip().casefold()
