"""A piece of a document, and the options that say how files are read into pieces."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from dlmjax.core.errors import UsageError
from dlmjax.data.fields import ROLES, Fields, match_fields
from dlmjax.data.files import Format
from dlmjax.data.messages import Message, Tool, as_text

PIECE_CHARS = 1 << 15
# Subword tokenizers start a new word at a lone space, so a cut there changes no token.
_LAST_WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_LINE_START = re.compile(r".*\S\n(?=\S)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How to read raw files. See the `data` keys of the same names in docs/configuration.md."""

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: bool = True
    skip_bad_records: bool = False
    split_text: Literal["file", "paragraph", "line"] = "file"
    text_field: str | None = None
    prompt_field: str | None = None
    context_field: str | None = None
    response_field: str | None = None
    messages_field: str | None = None
    chat_template: bool = True
    multiline_cells: bool = False
    chat_history: int | None = None
    rejected_field: str | None = None
    prompts_alone: bool = False

    is_earlier: ClassVar[bool] = False
    """Whether folders, chats and preferences are read as they were before reader 4, for a run that began then."""

    def __post_init__(self) -> None:
        if self.chat_history is not None and self.chat_history < 0:
            raise UsageError(f"chat_history cannot be negative; got {self.chat_history}.")

    def that_shape_tokens(self) -> dict[str, Any]:
        options = dataclasses.asdict(self)
        del options["multiline_cells"]  # It only lifts a refusal.
        for name in ("chat_history", "rejected_field", "prompts_alone"):
            if options[name] is getattr(ReadOptions, name):  # Stores from before the option keep their names.
                del options[name]
        return options

    @functools.cached_property
    def named_fields(self) -> tuple[tuple[str, str], ...]:
        return tuple((role, name) for role in ROLES if (name := getattr(self, f"{role}_field")))

    def match(self, fields: Sequence[str], place: str) -> Fields:
        return match_fields(fields, place, self.named_fields, self.prompts_alone, self.is_earlier)


class EarlierOptions(ReadOptions):
    is_earlier = True


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    ends_document: bool = True
    prompt: str | None = None
    """Set for a pair, whose `text` is the response."""
    earlier_turns: Sequence[Message] | None = None
    """Set for an assistant's turn in a conversation. A transcript has both these and a `prompt`."""
    place: str = ""
    """The file and line of a pair or turn, whose rendering may yet fail."""
    record: Mapping[str, Any] | None = None
    """The fields of the record that hold its labels."""
    system: str = ""
    """A pair's system prompt."""
    fields: Fields | None = None
    rejected: str | None = None
    """Set for a preference, whose `text` is the chosen answer."""
    given_keys: tuple[int, int] | None = None
    """Set where the piece's own text does not tell its `keys`."""
    answers: Sequence[Message] = ()
    """The turns of `text` and `rejected`, where those are more than a content."""
    tools: Sequence[Tool] = ()

    @property
    def keys(self) -> tuple[int, int]:
        """Hashes of its prompt and of its whole record, by which it is held out. A text goes by its first piece."""
        if self.given_keys:
            return self.given_keys
        if not self.prompt and self.rejected is None:
            return (key_of(self.text),) * 2
        return record_keys([{"role": "user", "content": self.prompt or ""}], self.text, self.rejected or "")

    @property
    def size(self) -> int:
        """The bytes of its prompt and answers."""
        if not self.is_example:
            return len(_utf8(self.text))
        turns = map(as_text, self.earlier_turns or ()) if self.prompt is None else ()
        return len(_utf8("".join([self.system, self.prompt or "", *turns, self.text, self.rejected or ""])))

    @property
    def new_texts(self) -> list[str]:
        """Its texts, less the turns that a chat's earlier answers had too."""
        last_turn = self.earlier_turns[-1]["content"] if self.earlier_turns and self.prompt is None else ""
        return list(filter(None, (self.system, self.prompt, last_turn, self.text, self.rejected)))

    @property
    def is_prompt_alone(self) -> bool:
        return self.fields is not None and self.fields.by_role.keys().isdisjoint({"response", "messages", "text"})

    @property
    def is_continuation(self) -> bool:
        """Whether its prompt is only the start that a preference's two texts share, and so no user's message."""
        if self.fields is None or self.fields.is_earlier or self.earlier_turns:
            return False
        return self.rejected is not None and "prompt" not in self.fields.by_role

    @property
    def is_example(self) -> bool:
        return self.prompt is not None or self.earlier_turns is not None


def key_of(*texts: str) -> int:
    joined = "\0".join(filter(None, map(str.strip, texts)))
    return int.from_bytes(hashlib.sha256(_utf8(joined)).digest()[:8])


def record_keys(turns: Sequence[Message], *answers: str) -> tuple[int, int]:
    """A chat's prompt is its user's first message, so its answers, and chats that branch from it, stay together."""
    record = key_of(*(as_text(turn) for turn in turns if turn["role"] != "system"), *answers)
    opening = next((turn["content"] for turn in turns if turn["role"] == "user"), "")
    return key_of(opening) if opening.strip() else record, record


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def cut_document(chunks: Iterable[str]) -> Iterator[Piece]:
    """Regroups one document's text into pieces that are cut between words."""
    held, started = "", False
    for chunk in chunks:
        held, start = held + chunk, 0
        while len(held) - start > PIECE_CHARS:
            limit = start + PIECE_CHARS
            gap = _LAST_WORD_START.match(held, start, limit) or _LAST_LINE_START.match(held, start, limit)
            stop = gap.end() if gap else limit
            yield Piece(held[start:stop], ends_document=False)
            start, started = stop, True
        held = held[start:]
    if started or held.strip():
        yield Piece(held)


def inherited_options(trained: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """New files are made into documents as a run's own were. How those were encoded says nothing about these."""
    fields = [key for key in vars(ReadOptions()) if key.endswith("_field")]
    kept = ["split_text", "chat_template", "chat_history", *([] if given.keys() & fields else fields)]
    kept = [key for key in kept if key != "rejected_field"]  # It would refuse every file that holds no preferences.
    return {key: trained[key] for key in kept if key in trained} | dict(given)
