"""Chats as readers 1 to 3 took them, for the runs that those began: roles and contents alone, and nothing checked."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dlmjax.core.errors import UsageError
from dlmjax.data.chat import ChatFormat
from dlmjax.data.messages import NO_CONVERSATION, Message, Tool, text_of
from dlmjax.data.text import BadRecord

_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
}


def earlier_turns(messages: Any, place: str) -> list[Message]:
    """The errors keep their words, which are in the hash of data in memory whose bad records were skipped."""
    is_list = isinstance(messages, list | tuple) and all(isinstance(turn, Mapping) for turn in messages)
    turns = [{str(key).lower(): value for key, value in turn.items()} for turn in messages] if is_list else []
    said: list[tuple[Any, Any]] = [
        (turn.get("role", turn.get("from")), text_of(turn.get("content", turn.get("value")), place)) for turn in turns
    ]
    if not said or not all(isinstance(role, str) and isinstance(content, str) for role, content in said):
        raise BadRecord(f"{place}: {NO_CONVERSATION}")
    if unread := [field for field in ("tool_calls", "reasoning_content") if any(turn.get(field) for turn in turns)]:
        raise BadRecord(f"{place}: only a turn's role and content are read. Write its {unread[0]} into the content.")
    return [{"role": _ROLES.get(role.strip().lower(), role), "content": content} for role, content in said]


class EarlierChatFormat(ChatFormat):
    def _render(self, turns: Sequence[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        return self._template.render_as_given(turns, add_generation_prompt="add_generation_prompt" in options)

    def _reply(self, turns: Sequence[Message], answer: Message, prompt: str, options: Mapping[str, Any]) -> str:
        whole = self._render([*turns, answer])
        text = answer["content"].strip()
        if not (whole.startswith(prompt) or (text and text in whole)):
            raise UsageError("The chat template's finished turn does not continue its own generation prompt.")
        reply = whole[len(prompt) if whole.startswith(prompt) else whole.rindex(text) :]
        closing = self._special.search(reply, reply.index(text) + len(text) if text in reply else 0)
        return reply[: closing.end()] if closing else reply.rstrip("\n")

    def _check_prompt(self, turns: Sequence[Message], tools: Sequence[Tool], prompt: str, marked: str) -> None:
        pass

    @functools.cached_property
    def _unflagged(self) -> dict[str, int]:
        return {}

    @functools.cached_property
    def _marker_starts(self) -> dict[str, re.Pattern[str]]:
        starts = super()._marker_starts
        return dict.fromkeys(starts, starts["user"])
