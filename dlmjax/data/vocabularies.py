"""Builds the tokenizers of models that ship a bare vocabulary and no tokenizer.json."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from upath import UPath

from dlmjax.core.errors import UsageError

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def has_vocabulary(folder: UPath) -> bool:
    return (folder / "merges.txt").is_file() or (folder / "vocab.txt").is_file()


def from_vocabulary(folder: UPath, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """The files do not say how text is split, so only known tokenizer classes are taken."""
    kind = str(settings.get("tokenizer_class", "")).removesuffix("Fast")
    if (folder / "merges.txt").is_file():
        model = tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
        if kind in ("Qwen2Tokenizer", "DreamTokenizer"):
            return _with_added_tokens(_qwen2(model), folder, settings)
        if kind in ("", "RobertaTokenizer") and model.token_to_id("<mask>") is not None:
            return _with_added_tokens(_roberta(model), folder, settings)
    elif (folder / "vocab.txt").is_file():
        vocab = tokenizers.models.WordPiece.read_file(str(folder / "vocab.txt"))
        if kind in ("", "EsmTokenizer") and "<cls>" in vocab:
            return _with_added_tokens(_esm(vocab), folder, settings)
        if kind in ("", "BertTokenizer", "DistilBertTokenizer") and "[CLS]" in vocab:
            return _with_added_tokens(_bert(vocab, settings), folder, settings)
    raise UsageError(
        f"{folder} has no tokenizer.json. If it holds another kind of tokenizer, convert it once with "
        "transformers: AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)."
    )


def byte_level(model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _qwen2(model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    backend = byte_level(model)
    backend.normalizer = tokenizers.normalizers.NFC()
    words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_QWEN2_WORDS), "isolated")
    spelling = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, spelling])
    return backend


def _roberta(model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    mask = tokenizers.AddedToken("<mask>", lstrip=True, special=True)
    return _framed(byte_level(model), "<s>", "</s>", ["<pad>", "<unk>", mask])


def _esm(vocab: dict[str, int]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.decoder = tokenizers.decoders.Fuse()
    return _framed(backend, "<cls>", "<eos>", [token for token in vocab if token.startswith("<")])


def _bert(vocab: dict[str, int], settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    return _framed(backend, "[CLS]", "[SEP]", ["[PAD]", "[UNK]", "[MASK]"])


def _framed(backend: tokenizers.Tokenizer, start: str, end: str, others: Sequence[Any]) -> tokenizers.Tokenizer:
    backend.add_special_tokens([start, end, *others])
    ends = [(token, backend.token_to_id(token)) for token in (start, end)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{start} $A {end}", special_tokens=ends)
    return backend


def _with_added_tokens(
    backend: tokenizers.Tokenizer, folder: UPath, settings: Mapping[str, Any]
) -> tokenizers.Tokenizer:
    for index, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        backend.add_tokens([tokenizers.AddedToken(**token)])
        if backend.token_to_id(token["content"]) != int(index):
            raise UsageError(f"{folder}/tokenizer_config.json gives {token['content']} an id out of sequence, {index}.")
    return backend
