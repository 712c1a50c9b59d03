"""What is known of a task that has been run, beside its results, and how the harness's log gives that."""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

ItemId = tuple[str, int]
"""A task's name, and the number of one of its items."""


@dataclasses.dataclass(frozen=True)
class TaskReport:
    """How one task was run, and the outcome of each of its items."""

    name: str
    version: str
    fewshot: int
    """The examples in each prompt."""
    items: list[dict[str, Any]]
    """Each has JSON values: its number as `item`, and `prompt`, `answer`, `target`, `scores`, `prompt_cut` and
    `too_long`. See docs/evaluation.md."""

    def summary(self) -> dict[str, Any]:
        return {
            "version": self.version,
            "fewshot": self.fewshot,
            "items": len(self.items),
            "prompts_cut": sum(item["prompt_cut"] for item in self.items),
            "too_long": [item["item"] for item in self.items if item["too_long"]],
        }


def harness_report(
    name: str, task: Any, results: Mapping[str, Any], cut: Collection[ItemId], too_long: Collection[ItemId]
) -> TaskReport:
    by_item: dict[int, list[Mapping[str, Any]]] = {}
    for sample in results["samples"][name]:
        by_item.setdefault(sample["doc_id"], []).append(sample)
    items = []
    for number, samples in by_item.items():
        item = {"item": number, **_ANSWERS[task.OUTPUT_TYPE](task, samples), "target": samples[0]["target"]}
        item["scores"] = _scores(samples)
        item["prompt_cut"] = (name, number) in cut
        item["too_long"] = (name, number) in too_long
        items.append(json.loads(json.dumps(item, default=_plain)))
    return TaskReport(name, str(results["versions"][name]), results["n-shot"][name], items)


def _scores(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """They are named as the task's figures are."""
    return {
        f"{metric},{sample['filter']}".removesuffix(",none"): sample[metric]
        for sample in samples
        for metric in sample["metrics"]
    }


def _generated(task: Any, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    prompt, _ = samples[0]["arguments"][0]
    texts = samples[0]["resps"][0]
    extracted = {sample["filter"]: sample["filtered_resps"][0] for sample in samples if sample["filter"] != "none"}
    return {"prompt": prompt, "answer": texts[0] if len(texts) == 1 else texts, "extracted": extracted}


def _chosen(task: Any, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    # Mutual information asks for each choice again, with no prompt.
    count = len(task.doc_to_choice(samples[0]["doc"]))
    choices = _scored(samples[0])[:count]
    likeliest = int(np.argmax([choice["log_likelihood"] for choice in choices]))
    prompt = choices[likeliest]["prompt"]
    if all(choice["prompt"] == prompt for choice in choices):
        for choice in choices:
            del choice["prompt"]
    return {"prompt": prompt, "answer": choices[likeliest]["text"], "chosen": likeliest, "choices": choices}


def _continued(task: Any, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    choices = _scored(samples[0])
    return {"prompt": choices[0]["prompt"], "answer": None, "choices": choices}


def _whole_text(task: Any, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {"prompt": "", "answer": None, "log_likelihood": samples[0]["resps"][0][0]}


def _scored(sample: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        {"prompt": prompt, "text": text, "log_likelihood": responses[0][0], "is_greedy": responses[0][1]}
        for (prompt, text), responses in zip(sample["arguments"], sample["resps"], strict=True)
    ]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


_ANSWERS = {
    "generate_until": _generated,
    "multiple_choice": _chosen,
    "loglikelihood": _continued,
    "loglikelihood_rolling": _whole_text,
}
