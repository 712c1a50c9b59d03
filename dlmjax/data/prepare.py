"""Tokenizes a raw corpus into one shard of a token store, in constant memory."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from upath import UPath

from dlmjax.data.chat import ChatFormat
from dlmjax.data.readers import Piece
from dlmjax.data.sources import RawCorpus
from dlmjax.data.store import FORMAT_VERSION, INDEX_DTYPE, Manifest, digest, read_manifests, shard_file
from dlmjax.data.tokenizer import Tokenizer
from dlmjax.data.tokenizer_specs import read_tokenizer
from dlmjax.errors import UsageError
from dlmjax.paths import write_json

_GROUP_CHARACTERS = 1 << 20
_GROUP_PIECES = 4096


class _Encoded(NamedTuple):
    tokens: np.ndarray
    documents: np.ndarray
    pairs: bool


def stamp_of(corpus: RawCorpus, tokenizer: Tokenizer) -> str:
    """Changes whenever preparing again might give other tokens."""
    return digest(
        [
            FORMAT_VERSION,
            corpus.stamps(),
            dataclasses.asdict(corpus.options),
            tokenizer.fingerprint,
            tokenizer.chat_template,
        ]
    )


def prepare(
    corpus: RawCorpus,
    folder: UPath,
    tokenizer: Tokenizer,
    shard: int = 0,
    shards: int = 1,
    progress: Callable[[int, int], None] = lambda documents, tokens: None,
) -> Manifest:
    """Writes a shard unless it is there already. A failure leaves nothing behind, and replaces nothing."""
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
    manifest = Manifest(
        version=FORMAT_VERSION,
        shard=shard,
        shards=shards,
        documents=0,
        tokens=0,
        pairs=False,
        dtype=dtype.str,
        tokenizer=tokenizer.fingerprint,
        inputs=digest([corpus.sizes(), dataclasses.asdict(corpus.options), tokenizer.chat_template]),
        stamp=stamp_of(corpus, tokenizer),
        sha256="",
    )
    if finished := _find_finished(folder, manifest):
        return finished

    token_file, index_file = (shard_file(folder, shard, shards, suffix) for suffix in ("tokens", "index"))
    token_hash, index_hash = hashlib.sha256(), hashlib.sha256()
    documents, tokens, pairs = 0, 0, False
    with _removed_on_failure(folder, token_file, index_file):
        with token_file.open("wb") as token_sink, index_file.open("wb") as index_sink:
            for encoded in _encode(corpus, corpus.pieces(shard, shards), tokenizer):
                token_bytes, index_bytes = encoded.tokens.astype(dtype).tobytes(), encoded.documents.tobytes()
                token_sink.write(token_bytes)
                index_sink.write(index_bytes)
                token_hash.update(token_bytes)
                index_hash.update(index_bytes)
                documents, tokens = documents + len(encoded.documents), tokens + len(encoded.tokens)
                pairs = encoded.pairs
                progress(documents, tokens)
        if not all((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")):
            tokenizer.save(folder)
        sha256 = digest([token_hash.hexdigest(), index_hash.hexdigest()])
        manifest = dataclasses.replace(manifest, documents=documents, tokens=tokens, pairs=pairs, sha256=sha256)
        write_json(shard_file(folder, shard, shards, "json"), dataclasses.asdict(manifest))
    return manifest


def _find_finished(folder: UPath, wanted: Manifest) -> Manifest | None:
    """Returns the wanted shard if it is already written. Refuses a folder that holds anything at odds."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give a folder for the token store.")
    mend = "Nothing was changed: choose another folder, or delete this one first."
    for found in read_manifests(folder):
        if found.tokenizer != wanted.tokenizer:
            raise UsageError(f"{folder} holds a store that was made with another tokenizer. {mend}")
        if found.shards != wanted.shards:
            raise UsageError(f"{folder} holds a store of {found.shards} shard(s), not {wanted.shards}. {mend}")
        if found.inputs != wanted.inputs or (found.shard == wanted.shard and found.stamp != wanted.stamp):
            raise UsageError(f"{folder} holds a store of other inputs, or they have changed since. {mend}")
        if found.shard == wanted.shard:
            return found
    if (folder / "tokenizer_config.json").exists() and not (folder / "tokenizer.json").exists():
        raise UsageError(f"{folder} holds a tokenizer_config.json of something else. {mend}")
    if (folder / "tokenizer.json").exists() and read_tokenizer(folder).fingerprint != wanted.tokenizer:
        raise UsageError(f"{folder} holds another tokenizer.json. {mend}")
    return None


@contextlib.contextmanager
def _removed_on_failure(folder: UPath, *files: UPath) -> Iterator[None]:
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        with contextlib.suppress(OSError):  # Another machine's shard may be in the folder by now.
            for file in files:
                file.unlink(missing_ok=True)
            for path in created:
                path.fs.rmdir(path.path)
        raise


def _encode(corpus: RawCorpus, pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[_Encoded]:
    eos = np.array([tokenizer.eos_id])
    written, kinds, chat = 0, set(), functools.cache(lambda: ChatFormat(tokenizer))
    for group in _groups(pieces):
        kinds |= {piece.is_example for piece in group}
        if len(kinds) > 1:
            raise UsageError(
                f"{corpus.name} mixes running text with pairs or chats. Prepare each kind on its own, "
                "and list both in data.train."
            )
        pairs = True in kinds
        if pairs:
            prompts, texts = zip(*_encode_examples(group, tokenizer, chat(), corpus.options.chat_template), strict=True)
        else:
            prompts, texts = (eos[:0],) * len(group), tuple(tokenizer.encode_batch([piece.text for piece in group]))
        parts, index = [], []
        for piece, prompt, text in zip(group, prompts, texts, strict=True):
            parts += [prompt, text]
            written += len(prompt) + len(text)
            if piece.ends_document:
                parts.append(eos)
                written += 1
                index.append((written, len(prompt)))
        yield _Encoded(np.concatenate(parts), np.array(index, INDEX_DTYPE), pairs)


def _encode_examples(
    pieces: Iterable[Piece], tokenizer: Tokenizer, chat: ChatFormat, pairs_as_chats: bool
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields each example's prompt and response. A pair is a chat of two turns if the tokenizer has a template."""
    for piece in pieces:
        if piece.prompt is not None and not (pairs_as_chats and tokenizer.chat_template):
            yield tuple(tokenizer.encode_batch([piece.prompt, piece.text]))
            continue
        earlier = piece.earlier_turns or [{"role": "user", "content": piece.prompt or ""}]
        try:
            yield tuple(
                np.array(ids, np.int32)
                for ids in chat.example([*earlier, {"role": "assistant", "content": piece.text}])
            )
        except UsageError as error:
            raise UsageError(f"{piece.place}: {error}") from None


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Gathers enough text to keep the tokenizer's threads busy, and no more."""
    group: list[Piece] = []
    characters = 0
    for piece in pieces:
        group.append(piece)
        characters += (
            len(piece.text) + len(piece.prompt or "") + sum(len(turn["content"]) for turn in piece.earlier_turns or ())
        )
        if characters >= _GROUP_CHARACTERS or len(group) >= _GROUP_PIECES:
            yield group
            group, characters = [], 0
    if group:
        yield group
