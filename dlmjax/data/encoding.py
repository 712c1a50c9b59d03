"""Turns pieces of documents into tokens, a group at a time."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dlmjax.core.errors import UsageError
from dlmjax.data.chat import TRAINING_DATE, ChatFormat
from dlmjax.data.corpus import OnSkip, RawCorpus
from dlmjax.data.fields import Fields
from dlmjax.data.holdout import KeyTally
from dlmjax.data.pieces import Piece
from dlmjax.data.store import INDEX_DTYPE, TURNS_DTYPE
from dlmjax.data.text import BadRecord
from dlmjax.data.tokenizer import Tokenizer

_GROUP_CHARACTERS = 1 << 20
_GROUP_PIECES = 4096


class Encoded(NamedTuple):
    tokens: np.ndarray
    documents: np.ndarray
    keys: np.ndarray
    turns: np.ndarray
    pairs: bool
    preferences: bool
    fields: Iterable[Fields]


def encode_pieces(corpus: RawCorpus, pieces: Iterable[Piece], tokenizer: Tokenizer, skip: OnSkip) -> Iterator[Encoded]:
    eos = np.array([tokenizer.eos_id])
    written = 0
    tally = KeyTally()
    chat = functools.cache(lambda: ChatFormat(tokenizer, TRAINING_DATE))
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
        encoded: Iterable[tuple[Piece, np.ndarray, np.ndarray]]
        pairs = True in places_by_kind
        if pairs:
            encoded = _encode_examples(group, tokenizer, chat(), corpus.options.chat_template, skip)
        else:
            encoded = zip(group, itertools.repeat(eos[:0]), tokenizer.encode_batch([piece.text for piece in group]))
        parts = [eos[:0]]
        index = []
        turns = []
        for piece, prompt, text in encoded:
            tally.add(piece)
            if piece.earlier_turns:
                turns += [written + start for start in chat().user_turns(piece.earlier_turns)]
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
        yield Encoded(*arrays, pairs, preferences, fields.values())


def _encode_examples(
    pieces: Iterable[Piece], tokenizer: Tokenizer, chat: ChatFormat, pairs_as_chats: bool, skip: OnSkip
) -> Iterator[tuple[Piece, np.ndarray, np.ndarray]]:
    """Yields each example's prompt and response. A pair is a chat of two turns if the tokenizer has a template."""

    def encode(piece: Piece, answer: str) -> list[np.ndarray]:
        if piece.prompt is not None and not (pairs_as_chats and tokenizer.chat_template):
            given = f"{piece.system}\n\n{piece.prompt}" if piece.system else piece.prompt
            return tokenizer.encode_batch([given, answer])
        earlier = piece.earlier_turns or [{"role": "user", "content": piece.prompt or ""}]
        system = [{"role": "system", "content": piece.system}] if piece.system else []
        if piece.is_prompt_alone:
            return [np.array(ids, np.int32) for ids in (chat.prompt([*system, *earlier]), [])]
        turns = [*system, *earlier, {"role": "assistant", "content": answer}]
        return [np.array(ids, np.int32) for ids in chat.example(turns)]

    for piece in pieces:
        try:
            prompt, response = encode(piece, piece.text)
            if piece.rejected is not None:
                _, rejected = encode(piece, piece.rejected)
                response = _joined(response, rejected, tokenizer.eos_id)
        except UsageError as error:
            skip(BadRecord(f"{piece.place}: {error}"))
        else:
            yield piece, prompt, response


def _joined(chosen: np.ndarray, rejected: np.ndarray, eos_id: int) -> np.ndarray:
    if eos_id in chosen or eos_id in rejected:
        raise UsageError("The chat template puts an EOS inside an answer, so the two answers could not be told apart.")
    return np.concatenate([chosen, [eos_id], rejected])


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Gathers enough text to keep the tokenizer's threads busy, and no more."""
    group: list[Piece] = []
    characters = 0
    for piece in pieces:
        group.append(piece)
        characters += len(piece.text) + len(piece.prompt or "") + len(piece.system) + len(piece.rejected or "")
        if piece.earlier_turns:
            characters += sum(len(turn["content"]) for turn in piece.earlier_turns)
        if characters >= _GROUP_CHARACTERS or len(group) >= _GROUP_PIECES:
            yield group
            group = []
            characters = 0
    if group:
        yield group
