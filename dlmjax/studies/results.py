"""Gathers a study's finished work into one JSON document, from which every table and plot is made."""

import collections
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from dlmjax.studies.ledger import Entry, Unfinished
from dlmjax.studies.runner import Runner, pick
from dlmjax.studies.spec import Measure, Published, Row, Study, Table, plain

FORMAT_VERSION = 1

Results = dict[str, Any]


def gather(runner: Runner, tables: Mapping[str, Table], heading: Mapping[str, Any]) -> Results:
    """Takes a runner that is not working. An optional table with nothing finished is left out."""
    study = runner.study
    gathered = {name: _table(runner, table) for name, table in tables.items()}
    gathered = {
        name: found
        for name, found in gathered.items()
        if not tables[name].optional or any(row["seeds"] for row in found["rows"])
    }
    entries = runner.ledger.used
    runs = {name: entry for name, entry in entries.items() if "config" in entry}
    kept = ("arm", "seed", "after", "data_sha256", "diverged", "curve", "cpu_seconds")
    return {
        "format_version": FORMAT_VERSION,
        **heading,
        "title": study.title,
        "claim": study.claim,
        "cost": _cost(entries.values()),
        "tables": gathered,
        "tuning": runner.sweeps,
        "published": published_values(study),
        "arms": {entry["arm"]: _without_sweep(entry["config"]) for entry in runs.values()},
        "runs": {
            name: {"rate": entry["config"].get("optimizer.learning_rate")}
            | {key: entry[key] for key in kept if entry.get(key) not in (None, [])}
            for name, entry in runs.items()
        },
    }


def published_values(study: Study) -> dict[str, dict[str, Any]]:
    """Returns the values that are marked as the authors', for each arm and each kind of measure that has any."""
    groups: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    sources = [(name, arm.config) for name, arm in study.arms.items()]
    sources += [
        (f"{name}: {one.name}", one.arguments) for name, table in study.tables.items() for one in measures_of(table)
    ]
    for owner, values in sources:
        for key, value in values.items():
            if isinstance(value, Published) and value.value not in groups[owner].setdefault(key, []):
                groups[owner][key].append(value.value)
    return dict(groups)


def measures_of(table: Table) -> list[Measure]:
    return [measure for row in table.rows for measure in row.measures]


def _table(runner: Runner, table: Table) -> dict[str, Any]:
    return {
        "title": table.title,
        "primary": table.primary.figure,
        "lower_is_better": table.primary.lower_is_better,
        "also": list(table.also),
        "seeds": table.seeds,
        "x_label": table.x_label,
        "curves": table.curves,
        "rows": [_row(runner, table, row) for row in table.rows],
    }


def _row(runner: Runner, table: Table, row: Row) -> dict[str, Any]:
    seeds = {}
    for seed in range(table.seeds):
        with contextlib.suppress(Unfinished):
            figures = runner.figures(row.arm, seed, row.measures)
            shown = {name: pick(figures, name) for name in (table.primary.figure, *table.also)}
            seeds[str(seed)] = {"run": runner.run(row.arm, seed).name, **figures, **shown}
    baseline = row.against or table.rows[0].label
    return {
        "label": row.label,
        "series": row.series or row.arm,
        "x": row.x,
        "against": None if baseline == row.label else baseline,
        "claimed": row.claimed,
        "paper": dict(row.paper),
        "measures": [{"kind": measure.name, **plain(measure.arguments)} for measure in row.measures],
        "seeds": seeds,
    }


def _without_sweep(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in ("seed", "optimizer.learning_rate")}


def _cost(entries: Iterable[Entry]) -> dict[str, Any]:
    listed = list(entries)
    return {
        **{key: round(sum(entry[key] for entry in listed)) for key in ("seconds", "cpu_seconds")},
        **{key: sorted({entry[key] for entry in listed}) for key in ("hardware", "software")},
    }
