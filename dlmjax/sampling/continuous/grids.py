"""Chooses K of the T training steps, in rising order. The last is always T - 1."""

from collections.abc import Sequence

import numpy as np


def even_grid(total: int, count: int) -> np.ndarray:
    """Respacing.

    >>> even_grid(2000, 5).tolist()
    [0, 500, 1000, 1499, 1999]
    """
    return np.round(np.linspace(0, total - 1, count)).astype(int) if count > 1 else np.array([total - 1])


def adaptive_shares(abar: np.ndarray) -> np.ndarray:
    """Gives three equal stages, from the cleanest, shares in proportion to 1 / (the rise of sigma over each)."""
    third = len(abar) // 3
    rises = np.maximum(np.diff(np.sqrt(1 - abar[[0, third, min(2 * third, len(abar) - 2), -1]])), 1e-12)
    return (1 / rises) / np.sum(1 / rises)


def staged_grid(total: int, count: int, shares: Sequence[float] | np.ndarray) -> np.ndarray:
    """Adaptive Decay Sampling (arXiv:2305.04465): spreads each stage's share of the steps evenly over it.

    >>> staged_grid(2000, 5, [0.084, 0.368, 0.548]).tolist()
    [0, 667, 1000, 1334, 1999]
    """
    sizes = np.array([len(stage) for stage in np.array_split(np.arange(total), 3)])
    wanted = np.round(np.asarray(shares) / np.sum(shares) * count).astype(int)
    first = np.clip(wanted[0], 1, count - 2)
    second = np.clip(wanted[1], 1, count - 1 - first)
    counts = np.array([first, second, count - first - second])
    # A stage that is full passes its excess to the next cleaner one, and the cleanest passes it back.
    for full, other in ((2, 1), (1, 0), (0, 1), (1, 2)):
        excess = max(0, counts[full] - sizes[full])
        counts[[full, other]] += -excess, excess
    cleaner = [sizes[:stage].sum() + np.arange(counts[stage]) * sizes[stage] // counts[stage] for stage in (0, 1)]
    return np.concatenate([*cleaner, sizes[:2].sum() + even_grid(sizes[2], counts[2])])
