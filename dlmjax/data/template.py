"""Runs a tokenizer's chat template in Jinja's sandbox, and hands it each turn in a form that it writes.

Templates differ in what they know, and leave out the rest in silence. So each is tried on small conversations first.
"""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from dlmjax.core.errors import UsageError
from dlmjax.data.messages import (
    END_THINK,
    REASONING_KEYS,
    THINK,
    Message,
    Tool,
    as_json,
    reasoning_as_text,
    split_reasoning,
    untagged,
    with_calls_as_text,
)
from dlmjax.data.text import NOT_TEXT
from dlmjax.data.tokenizer import Tokenizer

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""For a tokenizer that has no template of its own."""

_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_TOOLS_HEADING = "You can call these functions:"

_PROBE = "dlmjax"
_SYSTEM, _USER, _ANSWER = ({"role": role, "content": "Hi"} for role in ("system", "user", "assistant"))
_ID = "call00001"
_CALL = {"id": _ID, "type": "function", "function": {"name": "f", "arguments": {"x": _PROBE}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Hi", "name": "f", "tool_call_id": _ID}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": _PROBE, "description": "f", "parameters": _PARAMETERS}}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, today: datetime.datetime) -> None:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        helpers = {"raise_exception": _refuse, "strftime_now": today.strftime}
        # transformers' generation tags only mark text, so they become a block that does nothing.
        self.source = _GENERATION_TAG.sub(
            lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", tokenizer.chat_template or PLAIN_TEMPLATE
        )
        try:
            self._template = sandbox.from_string(self.source, {**tokenizer.named_tokens, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"The tokenizer's chat template, line {error.lineno}: {error.message}") from None

    def render(self, turns: Sequence[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        """What the template has no place for goes into the text of a turn."""
        fitted: list[Message] = []
        for role, group in itertools.groupby(turns, lambda turn: turn["role"]):
            run = list(group)
            if role == "tool" and not self._writes_results:
                results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
                fitted.append({"role": "user", "content": "\n".join(results)})
            else:
                fitted += map(self._fitted_answer, run) if role == "assistant" else run
        if tools and not self._writes_tools:
            listed = "\n".join([_TOOLS_HEADING, *(as_json(tool["function"]) for tool in tools)])
            system = [fitted.pop(0)["content"]] if fitted[0]["role"] == "system" else []
            fitted.insert(0, {"role": "system", "content": "\n\n".join([*system, listed])})
            tools = ()
        if [turn["role"] for turn in fitted[:2]] == ["system", "user"] and not self._writes_system:
            fitted[:2] = [{**fitted[1], "content": f"{fitted[0]['content']}\n\n{fitted[1]['content']}"}]
        return self.render_as_given(fitted, **{"add_generation_prompt": False, "tools": list(tools) or None} | options)

    def render_as_given(self, turns: Sequence[Message], **options: Any) -> str:
        try:
            return self._template.render(messages=turns, **options)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = NOT_TEXT.sub("", str(error))
            raise UsageError(f"The tokenizer's chat template refused the conversation: {reason}") from None

    def reasoning_and_rest(self, answer: Message) -> tuple[str, str]:
        """Returns an answer's reasoning, in tags, and the rest of its content.

        A model whose prompt opens the reasoning writes only the closing tag.
        """
        content = answer["content"]
        knows_tags = THINK in self.source or END_THINK in self.source
        if "reasoning_content" not in answer and (knows_tags or content.lstrip().startswith(THINK)):
            return split_reasoning(content)
        return reasoning_as_text(answer), content

    @functools.cached_property
    def around_turns(self) -> str:
        """A sample of what the template writes around turns of each role."""
        samples = [_USER], [_SYSTEM, _USER, _ANSWER, _USER], [_USER, _ANSWER], [_USER, _ANSWER, _RESULT]
        return "".join(self._sample(turns, add_generation_prompt=turns[-1] != _ANSWER) for turns in samples)

    @functools.cached_property
    def within_turns(self) -> str:
        """A sample of what it writes for tools, calls and reasoning."""
        reasoned = {**_ANSWER, "reasoning_content": "Hi"}
        return self._sample([_USER, _CALLING, _RESULT, reasoned], tools=[_TOOL], enable_thinking=True)

    def _fitted_answer(self, answer: Message) -> Message:
        turn = dict(answer)
        reasoning, rest = self.reasoning_and_rest(answer)
        turn.pop("reasoning_content", None)
        if reasoning and self._reasoning_key:
            turn |= {self._reasoning_key: untagged(reasoning), "content": rest.lstrip("\n")}
        elif reasoning:
            turn["content"] = reasoning + rest
        return self._fitted_calls(turn) if "tool_calls" in turn else turn

    def _fitted_calls(self, turn: Message) -> Message:
        if self._writes_calls:
            return turn
        if self._writes_json_calls:
            return _with_json_arguments(turn)
        return {key: turn[key] for key in turn if key != "tool_calls"} | {"content": with_calls_as_text(turn)}

    @functools.cached_property
    def _writes_system(self) -> bool:
        """A template that fails on any conversation is left to say so."""
        return self._writes([{**_SYSTEM, "content": _PROBE}, _USER]) or not self._writes([{**_USER, "content": _PROBE}])

    @functools.cached_property
    def _writes_tools(self) -> bool:
        return self._writes([_USER], tools=[_TOOL])

    @functools.cached_property
    def _writes_calls(self) -> bool:
        """One that expects the arguments as JSON would print an object as Python does."""
        return self._writes([_USER, _CALLING]) and not self._writes([_USER, _CALLING], str({"x": _PROBE}))

    @functools.cached_property
    def _writes_json_calls(self) -> bool:
        return self._writes([_USER, _with_json_arguments(_CALLING)])

    @functools.cached_property
    def _writes_results(self) -> bool:
        return self._writes([_USER, self._fitted_calls(_CALLING), {**_RESULT, "content": "result0"}], "result0")

    @functools.cached_property
    def _reasoning_key(self) -> str | None:
        keys = (key for key in REASONING_KEYS if self._writes([_USER, {**_ANSWER, key: _PROBE}], enable_thinking=True))
        return next(keys, None)

    def _writes(self, turns: Sequence[Message], text: str = _PROBE, **options: Any) -> bool:
        options = {"add_generation_prompt": turns[-1]["role"] != "assistant", "tools": None} | options
        try:
            return text in self.render_as_given(turns, **options)
        except UsageError:
            return False

    def _sample(self, turns: Sequence[Message], **options: Any) -> str:
        try:
            return self.render(turns, **options)
        except UsageError:
            return ""


def _with_json_arguments(turn: Message) -> Message:
    calls = [
        {**call, "function": {**call["function"], "arguments": as_json(call["function"]["arguments"])}}
        for call in turn["tool_calls"]
    ]
    return {**turn, "tool_calls": calls}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
