"""Benchmarks beside the PyTorch baseline. Run them from the repository root: `python -m benchmarks.train`."""
