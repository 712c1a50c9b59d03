"""Sampling from a continuous model: which steps to keep, and one compiled loop over them."""
