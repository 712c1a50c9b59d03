"""Keeps the passwords and signatures of URLs out of what is stored, logged or printed."""

import re
from collections.abc import Mapping
from typing import Any

# A token may stand alone before the @, so the user's name goes too. Azure and the Hub use the @ for other things.
_USER = re.compile(r"(?<!abfs)(?<!abfss)(?<!hf)://[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*\?)[^\s'\"]*=[^\s'\"]*")
_URL = re.compile(r"[\w:+-]+://")


def hide_credentials(text: str) -> str:
    """Of every URL in a message.

    >>> hide_credentials("Cannot open https://ada:s3cret@host/a.jsonl?sig=xyz or gs://bucket/part-?.jsonl")
    'Cannot open https://***@host/a.jsonl?*** or gs://bucket/part-?.jsonl'
    """
    return _QUERY.sub(r"\1***", _USER.sub("://***@", text))


def without_credentials(value: Any) -> Any:
    """Hides those of each JSON value that is a URL. A text that only mentions one stays as it is."""
    if isinstance(value, Mapping):
        return {key: without_credentials(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_credentials, value))
    return hide_credentials(value) if isinstance(value, str) and _URL.match(value) else value
