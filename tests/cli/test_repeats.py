"""A flag that is given twice adds up, or says which value it drops."""

import pytest

from dlmjax.cli.main import parse


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("export run --out o --step 1 --step 2", "--step is given twice, so 2 is used and 1 is dropped. For several"),
        ("prepare a --out o --out=p", "--out is given twice, so 'p' is used and 'o' is dropped."),
        ("eval run --pack --no-pack", "--pack is given twice, so False is used and True is dropped."),
        ("eval run --checkpoints 1,2 --checkpoints", "--checkpoints is given twice, so 'all' is used"),
        ("sample run --option top_k=3 --top-k 2", "--top-k is given twice, so 3 is used and 2 is dropped."),
        ("sample run --num-hosts 2 --num-hosts 1", "--num-hosts is given twice"),
        ("train --workdir w --config tiny --config base", "--config is given twice, so 'base' is used"),
        ("train --workdir w --config tiny --config.seed=1 --config.seed 2", "--config.seed is given twice, so '2'"),
        ("bench --size standard --size accelerator", "--size is given twice"),
    ],
)
def test_a_dropped_value_is_named(capsys, line, warning):
    parse(line.split())
    (said,) = capsys.readouterr().err.splitlines()
    assert said.startswith(f"Warning: {warning}")


def test_lists_add_up_and_the_same_value_twice_drops_nothing(capsys):
    line = "eval run --tasks a,b --tasks c --measures d --measures e --lengths 1 --lengths 2 --seed 1 --seed 1"
    args = parse(line.split())
    assert (args.tasks, args.measures, args.lengths, args.seed) == (["a", "b", "c"], ["d", "e"], [1, 2], 1)
    assert parse(["diagnose", "run", "--data", "a", "--data", "b"]).data == ["a", "b"]
    assert not capsys.readouterr().err
