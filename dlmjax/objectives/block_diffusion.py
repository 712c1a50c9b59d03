"""Block diffusion (BD3-LM, arXiv:2503.09573; LLaDA2, arXiv:2512.15745), alone and with PCD."""

from collections.abc import Sequence
from typing import Any

from dlmjax.objectives import prefix_conditioned
from dlmjax.objectives.base import Objective
from dlmjax.objectives.masked_diffusion import masked
from dlmjax.objectives.recipe import Blocks


def block(
    size: int = 32,
    *,
    earlier_sizes: Sequence[tuple[int, int]] = (),
    t_per_block: bool | None = None,
    pcd: bool = False,
    **options: Any,
) -> Objective:
    """Denoises each block given the clean blocks before it, all in one pass over [noisy; clean].

    Args:
      size: the block size, which the checkpoint records for decoding.
      earlier_sizes: a schedule that leads up to it, as (until step, size) pairs in order.
      t_per_block: draw t for each block, as BD3-LM does, and not for each row, as LLaDA2 does. By default
        yes, but with CTC-S, which needs one t a row.
      pcd: start the blocks after a clean, causal prefix that gets the next-token loss.
      **options: those of `masked` or of `pcd`.

    >>> block(8, earlier_sizes=[(100, 1), (200, 4)], pcd=True).pattern
    Pattern(attention='pcd_blocks', shift=False, block_size=8)
    """
    blocks = Blocks(size, tuple(earlier_sizes), t_per_block)
    return (prefix_conditioned.pcd if pcd else masked)(_blocks=blocks, **options)
