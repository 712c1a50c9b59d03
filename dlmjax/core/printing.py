"""Makes text safe to print."""

import re
import sys

from dlmjax.core.credentials import hide_credentials

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_error(message: object) -> None:
    """A message may quote a file's name or a URL."""
    print(printable(hide_credentials(f"dlmjax: error: {message}")), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    r"""Spells out control characters, with which a model's output or a file's name could drive the terminal.

    >>> printable("a\x1b[2Jb\n")
    'a\\x1b[2Jb\n'
    """
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match.group()):02x}", text)
