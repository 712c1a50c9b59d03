"""Makes the tokenizer that a user names: `bytes`, `bpe:N`, a tokenizer.json, a folder or a hub id."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers
from upath import UPath

from dlmjax.data.sources import RawCorpus
from dlmjax.data.tokenizer import EOS, MASK, Tokenizer
from dlmjax.errors import UsageError
from dlmjax.paths import as_path, read_json

BPE_SAMPLE_CHARACTERS = 32_000_000

_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_EOS_SPELLINGS = (EOS, "</s>", "<|end_of_text|>", "<eos>", "[SEP]")
_MASK_SPELLINGS = (MASK, "<mask>", "[MASK]", "<|mdm_mask|>")
_KINDS = "bytes, bpe:N, a tokenizer.json, a folder that holds one, or a Hugging Face model id"


def make_tokenizer(spec: str, corpora: Sequence[RawCorpus] = ()) -> Tokenizer:
    """Returns the tokenizer that `spec` names. `bpe:N` is trained on a sample of `corpora`."""
    if spec == "bytes":
        return byte_tokenizer()
    if is_trained(spec):
        size = spec.removeprefix("bpe:")
        if not size.isdecimal() or int(size) < 258:
            raise UsageError(f"Tokenizer {spec}: write bpe:N, with N at least 258 (the bytes, EOS and the mask).")
        samples = (corpus.sample(BPE_SAMPLE_CHARACTERS // len(corpora)) for corpus in corpora)
        return train_bpe(itertools.chain.from_iterable(samples), int(size))
    path = as_path(spec)
    if path.exists():
        return read_tokenizer(path)
    if spec.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec):
        raise UsageError(f"The tokenizer {spec} does not exist. Give {_KINDS}.")
    return read_tokenizer(_download(spec))


def is_trained(spec: str) -> bool:
    return spec == "bpe" or spec.startswith("bpe:")


def byte_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are UTF-8 bytes, 256 is EOS and 257 is the mask.

    >>> byte_tokenizer().encode("é!")
    [195, 169, 33]
    """
    # Byte-level models spell a printable byte as itself, and the rest as the characters from U+0100 on.
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = map(chr, itertools.count(256))
    vocab = {(chr(byte) if chr(byte) in alphabet else next(stand_ins)): byte for byte in range(256)}
    return Tokenizer(_byte_level(tokenizers.models.BPE(vocab, [])))


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """Trains byte-level BPE with `size` ids, EOS and the mask among them, or fewer if the text runs out."""
    backend = _byte_level(tokenizers.models.BPE())
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size - 2, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend)


def read_tokenizer(path: UPath) -> Tokenizer:
    """Reads a tokenizer.json, or the one in a folder, with the special tokens named beside it."""
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise UsageError(
            f"{path} has no tokenizer.json. If it holds another kind of tokenizer, convert it once with "
            "transformers: AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)."
        )
    try:
        backend = tokenizers.Tokenizer.from_buffer(file.read_bytes())
    except Exception as error:  # The library raises plain exceptions.
        raise UsageError(f"{file} is not a Hugging Face tokenizer ({error}). Give {_KINDS}.") from None
    settings: dict[str, Any] = {}
    for name in reversed(_SETTINGS_FILES):
        if (file.parent / name).is_file():
            settings |= {key: value for key, value in read_json(file.parent / name).items() if value}

    def special(role: str, spellings: Sequence[str]) -> str:
        named = settings.get(role)
        named = named["content"] if isinstance(named, dict) else named
        specials = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        # A named token counts only if this file has it: the settings may be another tokenizer's.
        if named and backend.token_to_id(named) is not None:
            return named
        return next((spelling for spelling in spellings if spelling in specials), spellings[0])

    return Tokenizer(backend, special("eos_token", _EOS_SPELLINGS), special("mask_token", _MASK_SPELLINGS))


def _byte_level(model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _download(repo: str) -> UPath:
    import huggingface_hub  # Slow to import.

    try:
        folder = huggingface_hub.snapshot_download(repo, allow_patterns=["tokenizer.json", *_SETTINGS_FILES])
    except Exception as error:  # Each layer of the client has its own errors.
        cause = str(error).strip().splitlines()[0]
        raise UsageError(
            f"The tokenizer {repo} is not a local path, and the hub did not give it ({cause}). Give {_KINDS}."
        ) from None
    return as_path(folder)
