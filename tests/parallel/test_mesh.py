import dataclasses

import numpy as np
import pytest

from dlmjax import UsageError, make_mesh


def test_minus_one_takes_the_remaining_devices():
    assert dict(make_mesh(data=2, fsdp=-1, tensor=2).shape) == {"data": 2, "fsdp": 2, "expert": 1, "tensor": 2}


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"fsdp": -1}, "at most one"),
        ({"tensor": 0}, "positive"),
        ({"tensor": 3}, "8 device"),
        ({"data": 16}, "8 device"),
    ],
)
def test_impossible_meshes_are_refused(sizes, message):
    with pytest.raises(UsageError, match=message):
        make_mesh(**sizes)


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    platform: str
    slice_index: int
    device_kind: str = "a chip"
    process_index: int = 0


def islands_in(monkeypatch, platform, counts, **sizes):
    """Returns each place's slice or node. The devices are given out of order."""
    monkeypatch.setattr("dlmjax.parallel.mesh.Mesh", lambda grid, axes: grid)
    islands = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    grid = make_mesh(**sizes, devices=[Device(index, platform, int(island)) for index, island in enumerate(islands)])
    assert len(set(grid.flat)) == grid.size
    return np.vectorize(lambda device: device.slice_index)(grid)


def test_gpu_nodes_are_spanned_by_data_and_then_by_fsdp(monkeypatch):
    nodes = islands_in(monkeypatch, "gpu", [4] * 4, data=2, fsdp=-1, tensor=2)
    assert nodes[:, :, 0].tolist() == [[[0, 0], [0, 0], [1, 1], [1, 1]], [[2, 2], [2, 2], [3, 3], [3, 3]]]


@pytest.mark.parametrize(
    ("platform", "counts", "sizes", "message"),
    [
        ("tpu", [4, 4], {"fsdp": 8}, "Only the data axis may span TPU slices"),
        ("tpu", [4, 4], {"data": 2, "fsdp": 2}, "every slice whole"),
        ("gpu", [4, 4], {"tensor": 8}, "would span nodes"),
        ("gpu", [4, 2], {}, "equally many of each node"),
    ],
)
def test_meshes_that_misuse_the_slow_network_are_refused(monkeypatch, platform, counts, sizes, message):
    with pytest.raises(UsageError, match=message):
        islands_in(monkeypatch, platform, counts, **sizes)
