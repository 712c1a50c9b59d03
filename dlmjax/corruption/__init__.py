"""Noise schedules and masking, as pure functions of a key."""

from dlmjax.corruption.masking import draw_masks, draw_times
from dlmjax.corruption.schedules import Schedule, cosine, linear, polynomial

__all__ = ["Schedule", "cosine", "draw_masks", "draw_times", "linear", "polynomial"]
