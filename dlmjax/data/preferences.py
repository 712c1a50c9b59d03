"""Reads a record of a prompt with a chosen and a rejected answer, in each form that public data sets take."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dlmjax.data.fields import Fields, pair_field
from dlmjax.data.messages import Message, as_text, is_chat
from dlmjax.data.text import BadRecord

ReadTurns = Callable[[Any, str], list[Message]]
"""Takes a field's value and the record's place."""

_BEFORE_LAST_WORD = re.compile(r".*\s", re.DOTALL)
_FIRST_SPEAKER = re.compile(r"\s*(Human|User):")
_LAST_SPEAKER = "\nAssistant:"
_NAME_OR_NUMBER = re.compile(r"[\w./:@#-]*", re.ASCII)
_NAME_THE_PROMPT = "Name its field with --prompt-field (data.prompt_field)."


class Preference(NamedTuple):
    prompt: str | list[Message]
    chosen: str | Message
    rejected: str | Message


def read_preference(record: Mapping[str, Any], fields: Fields, place: str, read_turns: ReadTurns) -> Preference:
    """A record with no prompt of its own has it as the start that both answers share."""
    roles = fields.by_role

    def read(role: str) -> str | list[Message]:
        value = record[roles[role]]
        is_turns = is_chat(value) or role == "messages" or (isinstance(value, Mapping) and not fields.is_earlier)
        return read_turns(value, place) if is_turns else pair_field(record, roles[role], place)

    prompt = next((read(role) for role in ("prompt", "messages") if role in roles), None)
    chosen = read("response")
    rejected = read("rejected")
    if "messages" in roles and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        prompt = _before_answer(prompt, [chosen, rejected], place)
    if isinstance(chosen, list) and isinstance(rejected, list):
        return _of_conversations(prompt, chosen, rejected, place, fields.is_earlier)
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        raise BadRecord(f"{place}: one answer is a text and the other a conversation. Give both in the same form.")
    is_repeated = isinstance(prompt, str) and not fields.is_earlier and _both_go_on_from(prompt, chosen, rejected)
    if prompt is None or is_repeated:
        prompt = str(prompt) if is_repeated else _shared_prompt(chosen, rejected, record, fields, place)
        return Preference(prompt, chosen[len(prompt) :], rejected[len(prompt) :])
    return Preference(prompt, chosen, rejected)


def transcript_turns(prompt: str) -> list[Message]:
    """Returns the turns of a prompt that is a transcript, as in Anthropic's HH-RLHF, or else none.

    >>> transcript_turns("Human: Hi\\n\\nAssistant:")
    [{'role': 'user', 'content': 'Hi'}]
    """
    user = _FIRST_SPEAKER.match(prompt)
    if not (user and prompt.rstrip().endswith(_LAST_SPEAKER)):
        return []
    body = prompt.strip().removesuffix(_LAST_SPEAKER)
    gap = "\n\n" if body.endswith("\n") else "\n"
    _, *parts = re.split(f"{gap}({user[1]}|Assistant):", gap + body)
    return [
        {"role": "assistant" if speaker == "Assistant" else "user", "content": text.strip()}
        for speaker, text in zip(parts[::2], parts[1::2], strict=True)
    ]


def _both_go_on_from(prompt: str, *texts: str) -> bool:
    """Whether the texts repeat the prompt, and not just begin with its letters."""
    start = re.escape(prompt.rstrip()) + r"\s+\S"
    return bool(prompt.strip()) and all(text.startswith(prompt) and re.match(start, text) for text in texts)


def _shared_prompt(chosen: str, rejected: str, record: Mapping[str, Any], fields: Fields, place: str) -> str:
    """The cut comes after a transcript's last speaker, or before a space, where a tokenizer would make one anyway."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    if not fields.is_earlier:
        if _FIRST_SPEAKER.match(shared) and _LAST_SPEAKER in shared:
            return shared[: shared.rindex(_LAST_SPEAKER) + len(_LAST_SPEAKER)]
        if others := [field for field in fields.left if _may_be_prompt(record[field], shared)]:
            raise BadRecord(
                f"{place}: there is no prompt under a known name, and it may be any of {others[:10]}. "
                f"{_NAME_THE_PROMPT} If both answers start with the prompt, remove those fields."
            )
    start = _BEFORE_LAST_WORD.match(shared)
    if not (start and start[0].strip()):
        raise BadRecord(
            f"{place}: there is no prompt, and the two answers share no first word that could be one. "
            f"{_NAME_THE_PROMPT}"
        )
    return start[0].rstrip()


def _may_be_prompt(value: Any, shared: str) -> bool:
    if isinstance(value, str):
        return not _NAME_OR_NUMBER.fullmatch(value) and value.strip() not in shared
    if isinstance(value, Mapping | list):
        return any(_may_be_prompt(item, shared) for item in (value.values() if isinstance(value, Mapping) else value))
    return False


def _before_answer(turns: list[Message], answers: Sequence[str | list[Message]], place: str) -> list[Message]:
    """A conversation beside the two answers may end with one of them."""
    texts = [answer if isinstance(answer, str) else answer[-1]["content"] for answer in answers]
    if turns[-1]["content"] not in texts or len(turns) == 1:
        raise BadRecord(f"{place}: the conversation ends with an answer that is neither chosen nor rejected. Cut it.")
    return turns[:-1]


def _of_conversations(
    prompt: str | list[Message] | None, chosen: list[Message], rejected: list[Message], place: str, is_earlier: bool
) -> Preference:
    *earlier, last = chosen
    if _said(earlier) != _said(rejected[:-1]) or {last["role"], rejected[-1]["role"]} != {"assistant"}:
        raise BadRecord(f"{place}: the two conversations must be the same up to their last turn, the assistant's.")
    turns: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or []
    # Whole conversations repeat the prompt, if the record has one beside them.
    if isinstance(prompt, str):
        asked = [turn["content"].strip() for turn in earlier if turn["role"] == "user" or is_earlier]
        is_whole = any(is_earlier or prompt.strip() in text or text in prompt for text in asked)
        if asked and not is_whole:
            raise BadRecord(f"{place}: the prompt is no turn of the two conversations. Put it in them, or remove it.")
        if not asked and all(turn["role"] == "system" for turn in earlier):
            turns, earlier = [*earlier, *turns], []
    else:
        opening = int(not is_earlier and bool(earlier) and earlier[0]["role"] == "system")
        is_whole = bool(earlier) and _said(turns) in [_said(earlier[start:][: len(turns)]) for start in (0, opening)]
    context = earlier if is_whole else [*turns, *earlier]
    if not context:
        raise BadRecord(f"{place}: no turn comes before the answers. Name the prompt's field (data.prompt_field).")
    return Preference(context, last, rejected[-1])


def _said(turns: Sequence[Message]) -> list[tuple[str, str]]:
    return [(turn["role"], as_text(turn)) for turn in turns]
