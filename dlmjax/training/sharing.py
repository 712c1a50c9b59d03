"""What host 0 finds or makes while a run is set up, and hands to the other hosts."""

import tempfile
import uuid
from collections.abc import Callable

from upath import UPath

from dlmjax.data.store import TokenStore, shard_file
from dlmjax.data.tokenizer import Tokenizer
from dlmjax.data.tokenizer_specs import read_tokenizer
from dlmjax.parallel import hosts
from dlmjax.paths import PathLike, as_path
from dlmjax.stored_model import StoredModel, find_model

_MEND = "Keep the workdir and the tokens on storage that all hosts share, such as gs:// or a network file system."


def check_shared(workdir: UPath) -> None:
    """Refuses a workdir on each host's own disk, where a checkpoint would be written in pieces that never meet."""
    if hosts.count() == 1:
        return

    def write_probe() -> str:
        workdir.mkdir(parents=True, exist_ok=True)
        (workdir / (name := f".dlmjax-probe-{uuid.uuid4().hex}")).write_bytes(b"")
        return name

    probe = workdir / hosts.from_leader(write_probe)
    try:
        hosts.require_shared(probe, _MEND)
        hosts.meet()
    finally:
        if hosts.is_leader():
            probe.unlink()
    hosts.meet()


def await_record(workdir: UPath) -> None:
    hosts.meet()
    hosts.require_shared(workdir / "run.json", _MEND)


def shared_model(model: PathLike, step: int | None, weights: str = "raw") -> StoredModel:
    """Host 0 goes first: it fills a shared download cache, and picks the step of a run that is still saving."""
    return hosts.from_leader(
        lambda: find_model(model, step, weights), lambda found: found.step, lambda at: find_model(model, at, weights)
    )


def shared_tokenizer(choose: Callable[[], Tokenizer]) -> Tokenizer:
    def pack(tokenizer: Tokenizer) -> dict[str, str]:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save(as_path(folder))
            return {file.name: file.read_bytes().decode() for file in as_path(folder).iterdir()}

    def unpack(files: dict[str, str]) -> Tokenizer:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in files.items():
                (as_path(folder) / name).write_bytes(text.encode())
            return read_tokenizer(as_path(folder))

    return hosts.from_leader(choose, pack, unpack, patient=True)


def shared_stores(prepare: Callable[[], list[TokenStore]]) -> list[TokenStore]:
    def reopen(place: str, shards: int) -> TokenStore:
        hosts.require_shared(shard_file(as_path(place), 0, shards, "json"), _MEND)
        return TokenStore(as_path(place))

    return hosts.from_leader(
        prepare,
        lambda stores: [(str(store.folder), len(store.manifests)) for store in stores],
        lambda places: [reopen(*place) for place in places],
        patient=True,
    )
