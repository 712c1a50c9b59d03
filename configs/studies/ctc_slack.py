"""CTC-S (Ye, Kudo, Takahashi and Suzuki, arXiv:2601.22947)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dlmjax.studies import Arm, Measure, Row, Study, Table, at_least, highest, in_data, lowest, published

TITLE = "CTC-S"
CLAIM = (
    "A 1% shift clearly lowers the win rate of a model tuned with CE only, but not of one tuned with CE + CTC-S. That "
    "one wins on four open-ended benchmarks with no loss on the controls, and no block size lets CE only catch up. Its "
    "tables were not available."
)
LABELS = {"ce": "CE only", "slack": "slack only", "ctc": "CE + CTC-S"}
SLACK = "objective.ctc.slack_ratio"
WEIGHT = "objective.ctc.weight"
DECODER = {"planner": published("confidence"), "eos_last": published(True), "temperature": published(0.0)}
QUESTIONS = {"arena_hard": "jsonl", "mt_bench": "jsonl", "wildbench": "parquet", "creative_writing": "json"}


def laptop() -> Study:
    """Fine-tuning of one converged model on E2E, with the authors' slack, weight, padding and decoder."""
    train, valid, test = (in_data(f"seq2seq/e2e.{split}.jsonl.gz") for split in ("train", "valid", "test"))
    base = {"data.train": train, "data.valid": valid, "objective.name": "masked", "eval.every": 500}
    # The context leaves the longest prompt room for the widest canvas.
    tuned: dict[str, Any] = {"train.steps": 300, "eval.every": 0, "model.context_length": 112}
    tuned |= {"decoding.block_size": None, "objective.scored_padding": published(0), "objective.masked_tails": False}
    prompts = Measure("generation", data=test, max_rows=256, batch_size=32, room=0.0)
    answers = prompts.but(steps=16, **DECODER)
    # With EOS last an answer tends to fill its canvas, and slack takes up slots, so each loss chooses its own width.
    choices: dict[str, Any] = {"rates": (0.001, 0.003, 0.009), "widen": 1, "sweep": {"max_new_tokens": (24, 32, 48)}}
    tuning = answers.but(data=valid, max_rows=128), highest("bleu2")
    arms = {
        "base": Arm(base, preset="pairs", shared=True),
        "ce": Arm(tuned, like="base", after="base", tuning=tuning, **choices),
        "ctc": Arm({SLACK: published(0.5), WEIGHT: published(0.1)}, like="ce", **choices),
        "slack": Arm({WEIGHT: 0.0}, like="ctc"),
    }
    learned = at_least("bleu2", 0.6545)  # 85% of an autoregressive model's score.
    blocks = [Row(f"CE only, blocks of {size}", "ce", [answers.but(block_size=size)]) for size in (4, 8)]
    blocks.append(Row("the base, with its own decoder", "base", [prompts]))
    quality = _quality("With no shift", answers.but(shift=0), "bleu2", ["rouge2"])
    # The paper's 1% would move a quarter of a token of so short a response.
    shifts = _shifts(answers, "bleu2", doses=(0, 6), claimed_dose=6)
    tables = {
        "quality": dataclasses.replace(quality, rows=[*quality.rows, *blocks], bar=learned),
        "shifts": dataclasses.replace(shifts, bar=learned),
    }
    # The bound counts the padding, which these models do not learn.
    return Study(title=TITLE, claim=CLAIM, arms=arms, tables=tables, curve="loss")


def paper() -> Study:
    config = {
        "init_from": published("GSAI-ML/LLaDA-8B-Instruct"),
        "data.train": published(in_data("instruct/magpie_pro")),
        "data.seq_len": published(2048),
        "data.pack": False,
        "objective.name": "masked",
        "objective.scored_padding": published(0),
        "decoding.block_size": None,
        "lora.rank": published(128),
        "lora.alpha": published(32.0),
        "lora.targets": published(("query", "key", "value", "embedding", "down", "head")),
        "optimizer.learning_rate": published(2e-4),
        "train.batch_size": 128,
        "train.steps": 5000,  # The authors train for 3 epochs: set this to suit the examples that you keep.
    }
    decoding = {"max_new_tokens": published(1024), "steps": published(512), **DECODER}
    judged = {
        name: Measure("judged", benchmark=published(name), questions=in_data(f"open_ended/{name}.{end}"), **decoding)
        for name, end in QUESTIONS.items()
    }
    arena = judged.pop("arena_hard")
    tables = {
        "shifts": _shifts(arena, "win_rate", doses=(0, 1, 2, 4, 6), claimed_dose=1),
        "quality": _quality("With no shift", arena.but(shift=0), "win_rate", []),
        "blocks": _blocks(arena),
    }
    for name, measure in judged.items():
        tables[name] = _quality(name.replace("_", " ").capitalize(), measure, "win_rate", [])
    # The five benchmarks are the paper's. Which of the harness's forms of each to take is our choice.
    controls = ["gpqa_main_zeroshot", "mmlu", "mbpp_instruct", "ifeval", "gsm8k"]
    tasks = Measure("tasks", names=controls, allow_code=True, chat=True)
    rows = [Row(label, arm, [tasks]) for arm, label in LABELS.items()]
    tables["controls"] = Table(title="Capability controls", rows=rows, primary=highest("mean"), also=controls)
    arms = {
        "ce": Arm(config, preset="pod/llada_8b"),
        "slack": Arm({SLACK: published(0.5)}, like="ce"),
        "ctc": Arm({WEIGHT: published(0.1)}, like="slack"),
    }
    return Study(title=TITLE, claim=CLAIM, arms=arms, tables=tables, topology="v5p-128")


def _shifts(answers: Measure, figure: str, doses: Sequence[int], claimed_dose: int) -> Table:
    rows = [
        Row(
            f"{label}, {dose}%",
            arm,
            [answers.but(shift=dose / 100)],
            against=f"CE only, {dose}%" if dose else f"{label}, 0%",
            claimed=arm == "ctc" and dose == claimed_dose,
            headline=arm == "ctc" and dose == claimed_dose,
            x=dose,
            series=label,
        )
        for dose in doses
        for arm, label in LABELS.items()
    ]
    return Table(
        title="Each arm's drop under shifts",
        rows=rows,
        primary=lowest(f"{figure}_drop"),
        also=[figure, "moved", "length"],
        x_label="content tokens shifted (%)",
    )


def _blocks(answers: Measure) -> Table:
    rows = [
        Row("CE + CTC-S, one block", "ctc", [answers.but(shift=0)], series="CE + CTC-S"),
        Row("CE only, one block", "ce", [answers.but(shift=0)], series="CE only"),
        *(
            Row(f"CE only, blocks of {size}", "ce", [answers.but(block_size=size)], series="CE only")
            for size in (8, 32, 128, 512)
        ),
    ]
    return Table(title="Block sizes", rows=rows, primary=highest("win_rate"), also=["length", "eos_rate"])


def _quality(title: str, answers: Measure, figure: str, more: list[str]) -> Table:
    rows = [Row(label, arm, [answers], claimed=arm == "ctc", headline=arm == "ctc") for arm, label in LABELS.items()]
    return Table(title=title, rows=rows, primary=highest(figure), also=[*more, "slack_share", "length", "eos_rate"])
