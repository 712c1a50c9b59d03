"""Renders conversations with a tokenizer's chat template, in Jinja's sandbox."""

import bisect
import datetime
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from dlmjax.core.errors import UsageError
from dlmjax.data.text import BadRecord
from dlmjax.data.tokenizer import Tokenizer

Message = Mapping[str, str]

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""For a tokenizer that has no template of its own."""

# Put inside a special token that a user spelt out, so that only the template's own become special ids.
_BREAK = "\U0010fffd"
# Put before a message, to find it in a template's output.
_MARK = "\U0010fffc"
_UNREAD_FIELDS = ("tool_calls", "reasoning_content")
_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
}
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")

TRAINING_DATE = datetime.datetime(2024, 7, 26)
"""What a template takes for today in stored tokens, which must be the same on whatever day they are prepared."""


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, today: datetime.datetime | None = None) -> None:
        self._tokenizer = tokenizer
        spellings = sorted(tokenizer.special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings))})")
        self._special_start = re.compile(f"(?={self._special.pattern}).", re.DOTALL)
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        helpers = {"raise_exception": _refuse, "strftime_now": (today or datetime.datetime.now()).strftime}
        # transformers' generation tags only mark text, so they become a block that does nothing.
        source = _GENERATION_TAG.sub(
            lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", tokenizer.chat_template or PLAIN_TEMPLATE
        )
        try:
            self._template = sandbox.from_string(source, {**tokenizer.named_tokens, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"The tokenizer's chat template, line {error.lineno}: {error.message}") from None

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Returns the turns so far and the assistant's header."""
        return self._encode(self._render(messages, add_generation_prompt=True))

    def example(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """Returns the prompt and the response of a conversation that ends with the assistant's turn.

        The response ends with the template's end-of-turn token, unless that is EOS, which every document gets.
        """
        prompt = self._render(messages[:-1], add_generation_prompt=True)
        reply = self._reply(messages, prompt)
        prompt_ids = self._encode(prompt)
        # Encoded alone, the reply would get the space that SentencePiece models put before a text.
        whole = self._encode(prompt + reply)
        if whole[: len(prompt_ids)] == prompt_ids:
            response = whole[len(prompt_ids) :]
        else:  # A token spans the boundary, which generation can never produce.
            response = self._encode(self._tokenizer.eos_token + reply)[1:]
        return prompt_ids, response[:-1] if response[-1:] == [self._tokenizer.eos_id] else response

    def user_turns(self, messages: Sequence[Message]) -> list[int]:
        """Returns where the text of each user's message starts among the tokens of `prompt`, if there are several.

        Leaving out the tokens from the first of these to another keeps the system turn and a whole header.
        """
        count = sum(turn["role"] == "user" for turn in messages)
        if count < 2:
            return []
        marked = [
            {**turn, "content": re.sub(r"^\s*", rf"\g<0>{_MARK}", turn["content"])} if turn["role"] == "user" else turn
            for turn in messages
        ]
        *befores, last = self._render(marked, add_generation_prompt=True).split(_MARK)
        prompt = self._render(messages, add_generation_prompt=True)
        if len(befores) != count or "".join([*befores, last]) != prompt:  # The template rewrites messages.
            return []
        ends: list[int] = []
        offset = 0
        for part in prompt.split(_BREAK):
            ends += [offset + end for end in self._tokenizer.markup_ends(part)]
            offset += len(part) + 1
        starts = []
        offset = 0
        for before in befores:
            # The space before a message may be a part of its first token.
            starts.append(bisect.bisect_right(ends, offset + len(before.rstrip(" "))))
            offset += len(before)
        return starts

    def end_of_turn(self) -> tuple[int, ...]:
        """Returns the special token that closes the assistant's turn, if there is one other than EOS."""
        _, response = self.example([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}])
        return tuple(token for token in response[-1:] if token in self._tokenizer.special_ids.values())

    def around_message(self) -> tuple[str, str]:
        """Returns the text that a prompt of one user's turn has before that turn's content, and after it."""
        mark = "dlmjax"
        rendered = self._tokenizer.decode(self.prompt([{"role": "user", "content": mark}]))
        before, _, after = rendered.rpartition(mark)
        return before, after

    def _reply(self, messages: Sequence[Message], prompt: str) -> str:
        whole = self._render(messages, add_generation_prompt=False)
        answer = self._escape(messages[-1]["content"]).strip()
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
        elif answer and answer in whole:  # Some templates reword a header once it is answered.
            reply = whole[whole.rindex(answer) :]
        else:
            raise UsageError("The chat template's finished turn does not continue its own generation prompt.")
        end = reply.index(answer) + len(answer) if answer in reply else 0
        closing = self._special.search(reply, end)
        return reply[: closing.end()] if closing else reply.rstrip("\n")

    def _render(self, messages: Sequence[Message], **options: Any) -> str:
        escaped = [{"role": self._escape(turn["role"]), "content": self._escape(turn["content"])} for turn in messages]
        try:
            return self._template.render(messages=escaped, **options)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UsageError(f"The tokenizer's chat template refused the conversation: {error}") from None

    def _escape(self, text: str) -> str:
        return self._special_start.sub(lambda match: match[0] + _BREAK, text)

    def _encode(self, rendered: str) -> list[int]:
        return [token for part in rendered.split(_BREAK) for token in self._tokenizer.encode_markup(part)]


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(turn, Mapping) for turn in value)


def checked_messages(messages: Any, place: str) -> list[Message]:
    """Also takes ShareGPT's turns, of `from` and `value`, and its names for the speakers."""
    is_list = isinstance(messages, list | tuple) and all(isinstance(turn, Mapping) for turn in messages)
    turns = [{str(key).lower(): value for key, value in turn.items()} for turn in messages] if is_list else []
    said: list[tuple[Any, Any]] = [
        (turn.get("role", turn.get("from")), _text_of(turn.get("content", turn.get("value")), place)) for turn in turns
    ]
    if not said or not all(isinstance(role, str) and isinstance(content, str) for role, content in said):
        raise BadRecord(f'{place}: a conversation must be a list of {{"role": TEXT, "content": TEXT}} objects.')
    if unread := [field for field in _UNREAD_FIELDS if any(turn.get(field) for turn in turns)]:
        raise BadRecord(f"{place}: only a turn's role and content are read. Write its {unread[0]} into the content.")
    return [{"role": _ROLES.get(role.strip().lower(), role), "content": content} for role, content in said]


def with_history(turns: Sequence[Message], exchanges: int | None) -> list[Message]:
    """Keeps any system turns, the user's last message, and so many of the exchanges before that. None keeps all."""
    starts = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if exchanges is None or len(starts) <= exchanges + 1:
        return list(turns)
    first = starts[-exchanges - 1]
    return [turn for index, turn in enumerate(turns) if index >= first or turn["role"] == "system"]


def _text_of(content: Any, place: str) -> Any:
    """Joins a list of text parts with nothing between them, as chat templates do, and spells a number."""
    if isinstance(content, int | float) and math.isfinite(content):
        return json.dumps(content)
    if not isinstance(content, list | tuple):
        return content
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise BadRecord(f"{place}: a turn has a part of type {kind!r} with no text. Only text is read: remove it.")
    return "".join(texts)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
