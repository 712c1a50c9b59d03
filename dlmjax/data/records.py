"""Turns a record into documents: a text, a pair, a preference, or the turns of a chat."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dlmjax.data.chat import Message, checked_messages, is_chat, with_history
from dlmjax.data.fields import optional_field, pair_field, response_field, string_field
from dlmjax.data.json_records import Placed
from dlmjax.data.pieces import Piece, ReadOptions, cut_document, record_keys
from dlmjax.data.preferences import read_preference
from dlmjax.data.text import BadRecord

MAX_EXAMPLE_CHARACTERS = 4_000_000
"""A pair or a chat is tokenized whole, which takes a hundred times its size."""
MAX_TURNS = 1000
"""Each answer is an example that repeats the turns before it."""


def pieces_of(records: Iterable[Placed | BadRecord], options: ReadOptions) -> Iterator[Piece | BadRecord]:
    for record in records:
        if isinstance(record, BadRecord):
            yield record
            continue
        try:
            yield from _read_record(record[1], record[0], options)
        except BadRecord as fault:
            yield fault


def _read_record(record: Mapping[str, Any], place: str, options: ReadOptions) -> Iterator[Piece]:
    """Finds any fault before it yields, so that a record is taken or skipped whole."""
    fields = options.match(tuple(record), place)
    roles = fields.by_role
    labels = {label: record[name] for label, name in fields.labels.items()}
    if "text" in roles:
        for piece in cut_document([string_field(record, roles["text"], place)]):
            yield Piece(piece.text, piece.ends_document, place=place, record=labels, fields=fields)
        return
    system = optional_field(record, roles["system"], place) if "system" in roles else ""
    if "rejected" in roles:
        prompt, chosen, rejected = read_preference(record, roles, place)
        piece = Piece(chosen, place=place, record=labels, fields=fields, rejected=rejected)
        yield _with_prompt(piece, prompt, system, record, options)
        return
    if "prompt" in roles and "response" not in roles:
        asked = record[roles["prompt"]]
        prompt = checked_messages(asked, place) if is_chat(asked) else pair_field(record, roles["prompt"], place)
        yield _with_prompt(Piece("", place=place, record=labels, fields=fields), prompt, system, record, options)
        return
    if "messages" in roles:
        given: list[Message] = []
        scored = checked_messages(record[roles["messages"]], place)
    elif is_chat(record[roles["prompt"]]) or is_chat(record[roles["response"]]):
        given, scored = _pair_as_turns(record, roles, place)
    else:
        prompt = _with_context(pair_field(record, roles["prompt"], place), record, roles, place)
        response = response_field(record, roles["response"], place)
        _within_limits([system, prompt, response], place)
        yield Piece(response, prompt=prompt, place=place, record=labels, system=system, fields=fields)
        return
    turns = _with_system([*given, *scored], system)
    first = max(1, len(turns) - len(scored))
    answers = [index for index in range(first, len(turns)) if turns[index]["role"] == "assistant"]
    if not answers:
        raise BadRecord(f"{place}: no turn of the conversation is an answer with the role 'assistant'.")
    contents = _within_limits([string_field(turn, "content", place) for turn in turns], place)
    keys = record_keys(turns)
    for index in answers:
        earlier = with_history(turns[:index], options.chat_history)
        yield Piece(contents[index], earlier_turns=earlier, place=place, record=labels, fields=fields, given_keys=keys)


def _with_prompt(
    piece: Piece, prompt: str | list[Message], system: str, record: Mapping[str, Any], options: ReadOptions
) -> Piece:
    """Completes a preference, or a prompt that has no answer."""
    assert piece.fields is not None
    roles = piece.fields.by_role
    place = piece.place
    answers = [string_field({"answer": answer}, "answer", place) for answer in (piece.text, piece.rejected or "")]
    if isinstance(prompt, str):
        prompt = _with_context(prompt, record, roles, place)
        _within_limits([system, prompt, *answers], place)
        return piece._replace(prompt=prompt, system=system)
    *earlier, last = prompt
    last = {**last, "content": _with_context(last["content"], record, roles, place)}
    turns = _with_system([*earlier, last], system)
    _within_limits([*(string_field(turn, "content", place) for turn in turns), *answers], place)
    return piece._replace(
        earlier_turns=with_history(turns, options.chat_history), given_keys=record_keys(turns, *answers)
    )


def _pair_as_turns(
    record: Mapping[str, Any], roles: Mapping[str, str], place: str
) -> tuple[list[Message], list[Message]]:
    """Reads TRL's conversational pairs, in which the prompt's own assistant turns are no examples."""
    prompt = record[roles["prompt"]]
    if not is_chat(prompt):
        prompt = [{"role": "user", "content": pair_field(record, roles["prompt"], place)}]
    response = record[roles["response"]]
    if not is_chat(response):
        response = [{"role": "assistant", "content": response_field(record, roles["response"], place)}]
    *earlier, last = checked_messages(prompt, place)
    last = {**last, "content": _with_context(last["content"], record, roles, place)}
    return [*earlier, last], checked_messages(response, place)


def _with_context(prompt: str, record: Mapping[str, Any], roles: Mapping[str, str], place: str) -> str:
    for role in ("context", "input"):
        context = optional_field(record, roles[role], place) if role in roles else ""
        if context:
            prompt += "\n\n" + context
    return prompt


def _with_system(turns: list[Message], system: str) -> list[Message]:
    """Many templates take only one system turn, so two that differ are joined."""
    if not system:
        return turns
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": system}, *turns]
    parts = dict.fromkeys(filter(None, (system, turns[0]["content"])))
    return [{"role": "system", "content": "\n\n".join(parts)}, *turns[1:]]


def _within_limits(turns: list[str], place: str) -> list[str]:
    if len(turns) > MAX_TURNS or sum(map(len, turns)) > MAX_EXAMPLE_CHARACTERS:
        raise BadRecord(
            f"{place}: a pair or chat may have {MAX_EXAMPLE_CHARACTERS:,} characters and {MAX_TURNS:,} turns at most. "
            "Split this one."
        )
    return turns
