"""Warns of a continuous model's sampling options that the other options leave without effect."""

import dataclasses
import warnings

from dlmjax.sampling.continuous.loop import Route, is_guided
from dlmjax.sampling.continuous.options import LatentDecoding
from dlmjax.sampling.idle import Reasons

_CALLER_OF_SAMPLE = 4


def warn_of_idle_options(options: LatentDecoding, route: Route, total: int) -> None:
    """Takes the settled options of a model of `total` steps. One that has its default value gets no warning."""
    usual = dataclasses.replace(options, eta=None, fluency=None).settled(total)
    defaults = {"eta": usual.eta, "fluency": usual.fluency, "control_updates": LatentDecoding.control_updates}
    for name, reason in _reasons(options, route, total):
        if name not in defaults or getattr(options, name) != defaults[name]:
            warnings.warn(f"{name} has no effect {reason}", stacklevel=_CALLER_OF_SAMPLE)


def _reasons(options: LatentDecoding, route: Route, total: int) -> Reasons:
    if options.steps == 1:
        yield "eta", "with one step, which goes straight to the prediction. Raise steps, or leave it out."
    if options.shares is not None and options.steps in (3, total):
        yield "shares", f"with {options.steps} steps, which leave the stages no choice. Change steps, or leave it out."
    if not options.control:
        yield "control_updates", "with no control. Give one, or leave it out."
    elif not is_guided(route.t[1:], total).any():
        for name in ("control", "control_updates", "fluency"):
            yield name, f"with {options.steps} step(s), as the cleanest latents are not guided. Raise steps."
    elif options.control_updates == 0:
        yield "fluency", "with control_updates=0, which guides nothing. Leave one of them out."
    elif options.control_updates == 1 and not route.steps.std.any():
        yield "fluency", "on one update with eta=0, which starts at the step's mean. Raise control_updates or eta."
