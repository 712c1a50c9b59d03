"""The measure of open-ended benchmarks, which waits for an outside judge."""

from typing import Any

from dlmjax.core.paths import as_path, read_json_object, write_json
from dlmjax.data.store import digest
from dlmjax.evaluation.records import existing, file_sha256
from dlmjax.evaluation.win_rate import judged_win_rate
from dlmjax.parallel import hosts
from dlmjax.studies.ledger import Unfinished
from dlmjax.studies.trained import Trained


def judged(
    trained: Trained,
    benchmark: str,
    questions: str,
    max_rows: int | None = None,
    shift: float | None = None,
    baseline: str | None = None,
    **decoding: Any,
) -> dict[str, float]:
    """Writes an open-ended benchmark's answers, and gives the win rate once their judgments lie beside them.

    Args:
      trained, benchmark, questions, max_rows: the model, and the arguments of `write_answers`.
      shift: move this share of the content tokens while decoding, and also give the drop from no shift.
      baseline: the opponent, if the judgments have several.
      **decoding: the arguments of `generate`.
    """
    doses = dict.fromkeys([shift or 0.0, *([] if shift is None else [0.0])])
    answers = [_Answers(trained, benchmark, questions, max_rows, dose, decoding) for dose in doses]
    figures, *_ = [one.written() for one in answers]
    if waiting := [one.request for one in answers if not one.is_judged()]:
        raise Unfinished("\n".join(waiting))
    own = answers[0].win_rate(baseline)
    unshifted = answers[-1].win_rate(baseline)
    return figures | {"win_rate": own} | ({} if shift is None else {"win_rate_drop": unshifted - own})


class _Answers:
    """One model's answers under one way of decoding. They are kept in its workdir, as judging may take days."""

    def __init__(
        self, trained: Trained, benchmark: str, questions: str, limit: int | None, dose: float, decoding: dict[str, Any]
    ) -> None:
        self._trained = trained
        self._decoding = decoding
        self._options = {"answers": benchmark, "questions": questions, "limit": limit, "shift": dose}
        folder = trained.workdir / "answers" / benchmark
        file = existing(as_path(questions))

        def name_by(content: int | str) -> str:
            settings = [trained.workdir.name, content, dose, sorted((decoding | {"limit": limit}).items())]
            return f"{trained.workdir.parent.name}-{digest(settings)[:8]}"

        # Earlier releases knew the questions by their size, and those answers may be with a judge.
        earlier = name_by(file.stat().st_size)
        is_earlier = hosts.from_leader((folder / f"{earlier}.figures.json").exists)
        self._name = earlier if is_earlier else name_by(file_sha256(file))
        ending = "jsonl" if benchmark in ("arena_hard", "mt_bench") else "json"
        self._answers, self._figures, self._judgments = (
            folder / f"{self._name}.{end}" for end in (ending, "figures.json", "judgments.jsonl")
        )

    @property
    def request(self) -> str:
        return f"Have {self._answers} judged as the model {self._name}, and save the judgments as {self._judgments}."

    def written(self) -> dict[str, float]:
        if not hosts.from_leader(self._figures.exists):
            options: dict[str, Any] = self._options | {"out": self._answers, "name": self._name}
            figures = self._trained.evaluate(None, [], self._decoding, **options)
            hosts.from_leader(lambda: write_json(self._figures, figures))
        return hosts.from_leader(lambda: read_json_object(self._figures))

    def is_judged(self) -> bool:
        return hosts.from_leader(self._judgments.exists)

    def win_rate(self, baseline: str | None) -> float:
        return hosts.from_leader(lambda: judged_win_rate(self._judgments, self._name, baseline).win_rate)
