"""A conversation with a model: its turns, and as many of them as fit in the next prompt."""

from collections.abc import Mapping
from typing import Any

from dlmjax.core.errors import UsageError
from dlmjax.data.chat import ChatFormat
from dlmjax.data.messages import Message
from dlmjax.data.text import NOT_TEXT
from dlmjax.inference.language_model import LanguageModel
from dlmjax.sampling import Sample
from dlmjax.sampling.loop import Observer

_LONGEST_ANSWER = 128


class Conversation:
    def __init__(
        self, model: LanguageModel, decoding: Mapping[str, Any], system: str | None, templated: bool | None
    ) -> None:
        """Without the template, the model is given the last message alone. By default it is used as in training."""
        model.options(decoding)  # A mistake in them is refused before the first message.
        self._model = model
        self._decoding = decoding
        self._format = ChatFormat(model.tokenizer)
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self.templated = model.prompt_format != "text" if templated is None else templated
        if system and not self.templated:
            raise UsageError("A system message needs the chat template. Add --template, or leave --system out.")
        self.turns: list[Message] = []
        """The user's and the assistant's, in turn."""

    def prompt(self, message: str) -> tuple[list[Message], int]:
        """Returns the turns to give with a message, and the number of earlier exchanges that no longer fit."""
        if NOT_TEXT.search(message):
            raise UsageError("The message is not UTF-8. Convert it, or set the terminal to UTF-8.")
        new: list[Message] = [{"role": "user", "content": message}]
        if not self.templated:
            return new, 0
        # Positions beyond the rows of fine-tuning may exist, but have not learnt to chat.
        context = self._model.config.context_length
        known = min(context, self._model.row_length or context)
        answer = min(self._decoding.get("max_new_tokens") or min(_LONGEST_ANSWER, known // 3), known // 2)
        history = self._model.chat_history
        first = 0 if history is None else max(0, len(self.turns) - 2 * history)
        for start in range(first, len(self.turns) + 1, 2):
            turns = [*self._opening, *self.turns[start:], *new]
            if len(self._format.prompt(turns)) + answer <= known:
                break
        return turns, start // 2

    def answer(self, turns: list[Message], observer: Observer | None) -> Sample:
        """Decodes the answer to a `prompt`. It changes nothing, so it can be given up at any point."""
        model = self._model
        prompt = turns if self.templated else turns[-1]["content"]
        return model.sample([prompt], chat=self.templated, observer=observer, **self._decoding)[0]

    def record(self, message: str, answer: str) -> None:
        self.turns += [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]
