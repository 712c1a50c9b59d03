"""Fills in this package's HTML files."""

import importlib.resources
from typing import Any

import jinja2


def render(template: str, **values: Any) -> str:
    """Escapes every value."""
    source = importlib.resources.files("dlmjax.display").joinpath(template).read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source).render(values)
