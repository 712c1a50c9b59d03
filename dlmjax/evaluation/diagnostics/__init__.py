"""Measures of the gaps between how a masked model is trained and how it is decoded. One file a gap."""
