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
