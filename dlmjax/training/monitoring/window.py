"""Sums up the steps since the last line of metrics, so that no spike falls between two lines."""

import math
from collections.abc import Mapping
from typing import Any

import pydantic

_WATCHED = ("loss", "grad_norm")


class _Spread(pydantic.BaseModel):
    total: float = 0.0
    count: int = 0
    largest: float = 0.0
    largest_at: int = 0


class Window(pydantic.BaseModel):
    """A checkpoint keeps it, so that a resumed run's next line is the one that an unbroken run would write."""

    spreads: dict[str, _Spread] = {}
    sources: dict[str, tuple[float, float]] = {}
    """The nats and the tokens of each."""

    def add_step(self, step: int, metrics: Mapping[str, Any]) -> None:
        for name in _WATCHED:
            spread = self.spreads.setdefault(name, _Spread())
            if not spread.count or metrics[name] > spread.largest:
                spread.largest = metrics[name]
                spread.largest_at = step
            spread.total += metrics[name]
            spread.count += 1

    def add_source(self, name: str, nats: float, tokens: float) -> None:
        if not math.isfinite(nats):
            return
        nats_before, tokens_before = self.sources.get(name, (0.0, 0.0))
        self.sources[name] = nats_before + nats, tokens_before + tokens

    def metrics(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for name, spread in self.spreads.items():
            found[f"{name}_mean"] = spread.total / spread.count
            found[f"{name}_max"] = spread.largest
            found[f"{name}_max_step"] = spread.largest_at
        # A loss that does not go by the view's weights has no nats to share out.
        return found | {
            f"loss/{name}": nats / tokens for name, (nats, tokens) in self.sources.items() if nats and tokens
        }


class Progress(pydantic.BaseModel):
    window: Window = Window()
    wall_seconds: float = 0.0
    lacks_signal: bool = False
    """Whether no step so far has had anything to learn from."""

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> "Progress":
        try:
            return cls.model_validate(stored)
        except pydantic.ValidationError:  # It costs one line its earlier steps, which is no reason to stop.
            return cls()
