"""A raw corpus: the user's inputs, resolved to files that can be read in order, in shards or in sample."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from upath import UPath

from dlmjax.data import grammar, python_corpus, stories, synthetic
from dlmjax.data.files import Pick, find_files, format_of, one_split
from dlmjax.data.holdout import MAX_SHARE
from dlmjax.data.pieces import Piece, ReadOptions
from dlmjax.data.readers import read_file
from dlmjax.data.tasks import names as tasks
from dlmjax.data.text import BadRecord

OnSkip = Callable[[BadRecord], None]


class Generated(NamedTuple):
    """A corpus that has no file."""

    identity: str
    read: Callable[[], Iterator[Piece | BadRecord]]


class RawCorpus:
    def __init__(
        self,
        inputs: Sequence[str],
        options: ReadOptions | None = None,
        report: Callable[[str], None] = lambda line: None,
        pick: Pick = one_split,
    ) -> None:
        self.name = ", ".join(inputs)
        self.options = options or ReadOptions()
        generated = {given: _generated(given) for given in inputs}
        files = find_files(
            [given for given in inputs if generated[given] is None], report, pick, self.options.is_earlier
        )
        if self.options.format is None:
            for file in files:
                format_of(file)  # Refuse now, and not after hours on the files before it.
        self.parts: list[UPath | Generated] = [*filter(None, generated.values()), *files]
        self.is_synthetic = all(synthetic.is_synthetic(given) or tasks.is_task(given) for given in inputs)
        self.holdout = MAX_SHARE
        """The share that a tokenizer must not be trained on. Until a run says, it is the most that one may hold out."""

    def stamps(self) -> list[str]:
        """Describes each file by name, size and time, so that a change shows without reading it."""
        return [part.identity if isinstance(part, Generated) else _stamp(part) for part in self.parts]

    def sizes(self) -> list[tuple[str, int]]:
        """Describes each file in a way that is the same on every machine that has a copy."""
        return [
            (part.identity, 0) if isinstance(part, Generated) else (part.name, part.stat().st_size)
            for part in self.parts
        ]

    def pieces(self, shard: int = 0, shards: int = 1, on_skip: OnSkip = lambda fault: None) -> Iterator[Piece]:
        """Reads every n-th file or, if there are fewer files than shards, every n-th document."""
        if len(self.parts) >= shards:
            for part in self.parts[shard::shards]:
                yield from self._read(part, on_skip)
            return
        document = 0
        # Every shard meets every bad record, and only the first counts them.
        for piece in self.pieces() if shard else self.pieces(on_skip=on_skip):
            if document % shards == shard:
                yield piece
            document += piece.ends_document

    def sample(self, characters: int) -> Iterator[Piece]:
        """Yields at most about `characters` of `Piece.new_texts`, from the beginnings of files across the corpus."""
        parts = self.parts[:: -(-len(self.parts) // 4096)]
        for done, part in enumerate(parts):
            # What a short file leaves unused passes to the files after it.
            floor = characters - characters // (len(parts) - done)
            for piece in self._read(part):
                characters -= sum(map(len, piece.new_texts))
                if characters <= floor:
                    yield piece._replace(ends_document=True)
                    break
                yield piece

    def _read(self, part: UPath | Generated, on_skip: OnSkip = lambda fault: None) -> Iterator[Piece]:
        for item in part.read() if isinstance(part, Generated) else read_file(part, self.options):
            if isinstance(item, Piece):
                yield item
            else:
                on_skip(item)


def _generated(given: str) -> Generated | None:
    if synthetic.is_synthetic(given):
        corpus = synthetic.parse(given)
        return Generated(repr(corpus), corpus.read)
    if tasks.is_task(given):
        problems = tasks.parse(given)
        return Generated(problems.identity, problems.read)
    if given == grammar.NAME:
        return Generated(grammar.IDENTITY, grammar.read_grammar)
    if given == stories.NAME:
        return Generated(stories.IDENTITY, stories.read_stories)
    return (
        Generated(python_corpus.identity(), python_corpus.read_python_corpus) if given == python_corpus.NAME else None
    )


def _stamp(file: UPath) -> str:
    info = file.fs.info(file.path)
    # File systems differ in which of these they give. On a disk `created` shows an edit that kept the size and mtime.
    marks = ("size", "mtime", "created", "etag", "ETag", "generation", "blob_id")
    return f"{file} {[str(info.get(mark)) for mark in marks]}"
