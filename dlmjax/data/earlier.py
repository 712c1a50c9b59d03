"""What the token stores and runs of earlier readers lack."""

import hashlib
from collections.abc import Iterator

import numpy as np

from dlmjax.data.holdout import KEYS_DTYPE
from dlmjax.data.store import TokenStore

_TOKENS_A_READ = 1 << 22


def separates_splits(reader: int) -> bool:
    """Runs of readers 1 and 2 read every file that they named, and left long chats out. They go on doing so."""
    return reader >= 3


def reads_whole_chats(reader: int) -> bool:
    """Runs of readers 1 to 3 keep their `EarlierOptions`, and the preferences that truncation makes ties."""
    return reader >= 4


def keys_from_tokens(store: TokenStore) -> np.ndarray:
    """Stands in for the `keys` of a store that has none, by reading all its tokens."""
    keys = np.zeros(store.documents, KEYS_DTYPE)
    lengths = store.tokenizer.byte_lengths
    before = b""
    for number, (tokens, prompt_length, length) in enumerate(_beginnings(store)):
        prompt = tokens[:prompt_length].tobytes()
        record = _key(tokens.tobytes())
        size = int(lengths[tokens].sum()) * length // len(tokens)
        # The prompt of a chat's next answer begins with the last one's.
        if before and prompt.startswith(before) and prompt != before:
            keys[number] = keys[number - 1]["prompt"], keys[number - 1]["record"], size
        else:
            keys[number] = _key(prompt) if prompt else record, record, size
        before = prompt
    return keys


def _beginnings(store: TokenStore) -> Iterator[tuple[np.ndarray, int, int]]:
    """Yields each document's tokens, of a giant one only the first, and the lengths of its prompt and of itself."""
    block = np.zeros(0, np.int32)
    offset = 0
    start = 0
    for entry in store.index(0, store.documents):
        end, prompt_length = entry.item()
        stop = min(end, start + _TOKENS_A_READ)
        if stop > offset + len(block):
            offset = start
            block = store.read(start, min(start + _TOKENS_A_READ, store.tokens))
        yield block[start - offset : stop - offset], prompt_length, end - start
        start = end


def _key(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])
