"""Finds the files that a study names under `--data-dir`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from upath import UPath

from dlmjax.errors import UsageError
from dlmjax.parallel import hosts
from dlmjax.paths import write_whole
from dlmjax.studies.derived import DERIVED
from dlmjax.studies.spec import DATA


class DataFolder:
    """Derived sets are written to `scratch`, as the folder itself may be read-only."""

    def __init__(self, root: UPath, scratch: UPath) -> None:
        self._root, self._scratch = root, scratch

    def require(self, values: Mapping[str, Any], mend: str) -> None:
        if missing := [path for path in map(self._source, named_files(values)) if not path.exists()]:
            raise UsageError(f"{missing[0]} is missing. {mend}")

    def stamp(self, values: Mapping[str, Any]) -> list[int]:
        """The files' sizes: the same on every copy, and other for nearly any other data."""
        return [path.stat().st_size for path in map(self._source, named_files(values)) if path.is_file()]

    def located(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._locate(value) for key, value in values.items()}

    def _locate(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._locate, value))
        if not (isinstance(value, str) and value.startswith(DATA)):
            return value
        name = value.removeprefix(DATA)
        if name not in DERIVED:
            return str(self._root / name)
        source = self._source(name)
        path = self._scratch / str(source.stat().st_size) / name.removeprefix("derived/")
        hosts.from_leader(lambda: None if path.exists() else _derive(name, source, path), patient=True)
        return str(path)

    def _source(self, name: str) -> UPath:
        return self._root / (DERIVED[name].source if name in DERIVED else name)


def named_files(values: Mapping[str, Any]) -> Iterator[str]:
    for value in values.values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, str) and item.startswith(DATA):
                yield item.removeprefix(DATA)


def _derive(name: str, source: UPath, path: UPath) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pairs = DERIVED[name].make(str(source))
    write_whole(path, "".join(json.dumps({"prompt": prompt, "response": text}) + "\n" for prompt, text in pairs))
