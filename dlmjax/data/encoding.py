"""Turns pieces of documents into tokens, a group at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dlmjax.core.errors import UsageError
from dlmjax.data.chat import TRAINING_DATE, ChatFormat, Example
from dlmjax.data.corpus import OnSkip, RawCorpus
from dlmjax.data.earlier_chats import EarlierChatFormat
from dlmjax.data.fields import Fields
from dlmjax.data.holdout import KeyTally
from dlmjax.data.messages import Message, as_text
from dlmjax.data.pieces import Piece, ReadOptions
from dlmjax.data.store import INDEX_DTYPE, TURNS_DTYPE
from dlmjax.data.text import BadRecord
from dlmjax.data.tokenizer import Tokenizer

_GROUP_CHARACTERS = 1 << 20
_GROUP_PIECES = 4096


class Unknowns(NamedTuple):
    """Counts of tokens, in which a character that the tokenizer drops is an unknown one.

    Those of prompts are kept apart, as long prompts would hide that the answers are unknown.
    """

    in_prompts: int = 0
    prompt_tokens: int = 0
    in_texts: int = 0
    text_tokens: int = 0
    first: str = ""
    """The first record or text that has one."""

    def plus(self, other: "Unknowns") -> "Unknowns":
        counts = (ours + theirs for ours, theirs in zip(self[:4], other[:4], strict=True))
        return Unknowns._make([*counts, self.first or other.first])

    @property
    def total(self) -> int:
        return self.in_prompts + self.in_texts

    @property
    def fraction(self) -> float:
        return max(self.in_prompts / max(1, self.prompt_tokens), self.in_texts / max(1, self.text_tokens))


class Encoded(NamedTuple):
    tokens: np.ndarray
    documents: np.ndarray
    keys: np.ndarray
    turns: np.ndarray
    pairs: bool
    preferences: bool
    fields: Iterable[Fields]
    unknown: Unknowns


class _Tokens(NamedTuple):
    piece: Piece
    prompt: np.ndarray
    text: np.ndarray
    user_starts: Sequence[int] = ()


def encode_pieces(corpus: RawCorpus, pieces: Iterable[Piece], tokenizer: Tokenizer, skip: OnSkip) -> Iterator[Encoded]:
    eos = np.array([tokenizer.eos_id])
    written = 0
    tally = KeyTally()
    examples = None
    places_by_kind: dict[bool, str] = {}
    places_by_preference: dict[bool, str] = {}
    for group in _groups(pieces):
        for piece in group:
            places_by_kind.setdefault(piece.is_example, piece.place or "a text file")
            places_by_preference.setdefault(piece.rejected is not None, piece.place)
        if len(places_by_kind) > 1:
            raise UsageError(
                f"{corpus.name} mixes running text ({places_by_kind[False]}) with pairs or chats "
                f"({places_by_kind[True]}). Prepare each kind on its own, and list both in data.train."
            )
        if len(places_by_preference) > 1:
            raise UsageError(
                f"{corpus.name} mixes preferences ({places_by_preference[True]}) with records that have no rejected "
                f"answer ({places_by_preference[False]}). Keep each kind in files of its own."
            )
        pairs = True in places_by_kind
        if pairs:
            examples = examples or _ExampleEncoder(tokenizer, corpus.options)
            encoded = list(examples.encode_all(group, skip))
        else:
            texts = tokenizer.encode_batch([piece.text for piece in group])
            encoded = [_Tokens(piece, eos[:0], text) for piece, text in zip(group, texts, strict=True)]
        parts = [eos[:0]]
        index = []
        turns = []
        for piece, prompt, text, user_starts in encoded:
            tally.add(piece)
            turns += [written + start for start in user_starts]
            parts += [prompt, text]
            written += len(prompt) + len(text)
            if piece.ends_document:
                parts.append(eos)
                written += 1
                index.append((written, len(prompt)))
        # Records with the same fields share one object.
        fields = {id(piece.fields): piece.fields for piece in group if piece.fields}
        preferences = True in places_by_preference
        arrays = np.concatenate(parts), np.array(index, INDEX_DTYPE), tally.take(), np.array(turns, TURNS_DTYPE)
        yield Encoded(*arrays, pairs, preferences, fields.values(), _unknowns(encoded, tokenizer))


class _ExampleEncoder:
    """A pair is a chat of two turns if the tokenizer has a template."""

    def __init__(self, tokenizer: Tokenizer, options: ReadOptions) -> None:
        self._tokenizer = tokenizer
        self._chat = (EarlierChatFormat if options.is_earlier else ChatFormat)(tokenizer, TRAINING_DATE)
        self._pairs_as_chats = options.chat_template and bool(tokenizer.chat_template)
        self._last: Example | None = None

    def encode_all(self, pieces: Iterable[Piece], skip: OnSkip) -> Iterator[_Tokens]:
        for piece in pieces:
            try:
                tokens = self._encode(piece)
            except (UsageError, RecursionError) as error:  # A call's arguments may be nested without end.
                skip(BadRecord(f"{piece.place}: {error}"))
            else:
                yield tokens

    def _encode(self, piece: Piece) -> _Tokens:
        texts = [] if piece.is_prompt_alone else [text for text in (piece.text, piece.rejected) if text is not None]
        if piece.prompt is not None and (piece.is_continuation or not self._pairs_as_chats):
            given = f"{piece.system}\n\n{piece.prompt}" if piece.system else piece.prompt
            prompt, *responses = self._tokenizer.encode_batch([given, *texts])
            return _Tokens(piece, prompt, self._joined(responses))
        system: list[Message] = [{"role": "system", "content": piece.system}] if piece.system else []
        turns = piece.earlier_turns or [*system, {"role": "user", "content": piece.prompt or ""}]
        answers = piece.answers or [{"role": "assistant", "content": text} for text in texts]
        self._last = example = self._chat.example(turns, answers, piece.tools, self._last)
        return _Tokens(piece, example.prompt, self._joined(example.responses), example.user_starts)

    def _joined(self, responses: Sequence[np.ndarray]) -> np.ndarray:
        """Puts an EOS between a preference's answers."""
        if len(responses) < 2:
            return responses[0] if responses else np.zeros(0, np.int32)
        chosen, rejected = responses
        eos_id = self._tokenizer.eos_id
        if eos_id in chosen or eos_id in rejected:
            raise UsageError(
                "The chat template puts an EOS inside an answer, so the two answers could not be told apart."
            )
        return np.concatenate([chosen, [eos_id], rejected])


def _unknowns(encoded: Sequence[_Tokens], tokenizer: Tokenizer) -> Unknowns:
    def count(ids: np.ndarray, text: str) -> tuple[int, int]:
        dropped = tokenizer.dropped_characters(text)
        return int(np.count_nonzero(ids == tokenizer.unknown_id)) + dropped, len(ids) + dropped

    found = Unknowns()
    for piece, prompt, text, _ in () if tokenizer.knows_all_text else encoded:
        asked = "".join([piece.system, piece.prompt or "", *map(as_text, piece.earlier_turns or ())])
        own = Unknowns(*count(prompt, asked), *count(text, piece.text + (piece.rejected or "")))
        found = found.plus(own._replace(first=piece.place or f"the text {piece.text[:40]!r}") if own.total else own)
    return found


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Gathers enough text to keep the tokenizer's threads busy, and no more."""
    group: list[Piece] = []
    characters = 0
    for piece in pieces:
        group.append(piece)
        characters += len(piece.text) + len(piece.prompt or "") + len(piece.system) + len(piece.rejected or "")
        characters += len(str(piece.tools)) if piece.tools else 0
        if piece.earlier_turns:
            characters += sum(len(as_text(turn)) for turn in piece.earlier_turns)
        if characters >= _GROUP_CHARACTERS or len(group) >= _GROUP_PIECES:
            yield group
            group = []
            characters = 0
    if group:
        yield group
