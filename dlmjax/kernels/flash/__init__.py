"""Fused attention: the arithmetic is written once in `passes`, and `mosaic` and `triton` run it over tiles."""
