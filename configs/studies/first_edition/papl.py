"""Planner Aware Path Learning (Peng et al., arXiv:2509.23405)."""

from collections.abc import Mapping, Sequence
from typing import Any

from dlmjax.studies import Arm, Measure, Row, Study, Table, highest, in_data, lowest, published

TITLE = "Planner Aware Path Learning"
CLAIM = (
    "PAPL raises protein foldability from 42.43% to 59.40% and HumanEval pass@1 from 18.5 to 20.8. On OpenWebText at "
    "128 steps, PAPL with P2 has a generative perplexity of 24.33 at an entropy of 5.16, and MDLM 61.5 at 5.52; no row "
    "there has the plain loss with P2."
)
PLANNERS = ("p2", "confidence", "ancestral")
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "alpha5": ("alpha 5", {"objective.papl.alpha": 5.0}),
    "alpha5_sharp": ("alpha 5, tau 0.2", {"objective.papl.alpha": 5.0, "objective.papl.tau": 0.2}),
    "code_form": ("the code's form", {"objective.papl.form": "code"}),
}
TEXT_FIGURES = ["entropy", "distinct2", "length", "eos_rate", "nelbo"]


def laptop() -> Study:
    text = {"data.train": in_data("text/tinystories.train.jsonl.gz"), "data.holdout": 0.05, "eval.every": 200}
    arms = _text_arms("plain", text, (0.002, 0.006, 0.018), alpha=1.0)
    bound = Measure("bound", data=in_data("text/tinystories.valid.jsonl.gz"), max_rows=256)
    samples = Measure(
        "samples", max_rows=48, batch_size=48, steps=32, temperature=1.0, top_p=0.9, judge="distilbert/distilgpt2"
    )
    yeast = {"data.train": in_data("protein/yeast_s288c.fasta.gz"), "data.holdout": 0.02, "data.tokenizer": "protein"}
    yeast |= {"train.steps": 400, "eval.every": 100}
    arms |= {
        "protein": Arm(yeast, like="masked"),
        "protein_papl": Arm(yeast | {"objective.papl.alpha": 5.0}, like="papl"),
    }
    # Another organism, as a random split of one proteome would leak through homologues.
    unseen = Measure("bound", data=in_data("protein/ecoli_k12.fasta.gz"), max_rows=512)
    drawn = Measure("proteins", lengths=[48], max_rows=32, batch_size=32, steps=24)
    proteins = Table(
        title="Proteins, without folding",
        rows=_crossed({"protein": "masked", "protein_papl": "PAPL, alpha 5"}, drawn, [unseen]),
        primary=lowest("nelbo"),
        also=["residue_entropy", "diversity"],
        seeds=1,
        curves=True,
    )
    return Study(title=TITLE, claim=CLAIM, arms=arms, tables=_text_tables(samples, bound, []) | {"proteins": proteins})


def paper() -> Study:
    on_pod = {"mesh.data": -1, "mesh.fsdp": 1, "eval.samples": 0}
    text = on_pod | {"data.train": published(in_data("openwebtext/train")), "data.valid": in_data("openwebtext/valid")}
    text |= {"data.seq_len": published(1024), "train.batch_size": published(512), "train.steps": published(228_000)}
    text |= {
        "optimizer.name": published("adamw"),
        "optimizer.learning_rate": published(3e-4),
        "model.vocab_size": 50_304,
    }
    arms = _text_arms("base", text, (), alpha=published(1.0))
    judge = published("openai-community/gpt2-large")
    samples = Measure("samples", max_rows=published(5000), steps=published(128), top_p=published(0.9), temperature=1.0)
    samples = samples.but(judge=judge, mauve_judge="openai-community/gpt2-large", data=in_data("openwebtext/test"))
    samples = samples.but(max_new_tokens=1024)
    figures = {
        "masked, ancestral": {"mauve": 0.015, "perplexity": 61.5, "entropy": 5.52},
        "PAPL, p2": {"mauve": 0.067, "perplexity": 24.33, "entropy": 5.16},
    }
    tables = _text_tables(samples, Measure("bound", data=in_data("openwebtext/test")), ["mauve"], figures)

    # 150M parameters is the paper's size, and this shape is ours.
    uniref = on_pod | {"data.train": published(in_data("protein/uniref50.fasta.gz")), "data.tokenizer": "protein"}
    uniref |= {
        "data.pack": False,
        "model.layers": 30,
        "model.width": 640,
        "model.heads": 10,
        "objective.name": "masked",
    }
    arms["protein"] = Arm(uniref, preset="base", rates=(1.5e-4, 3e-4, 6e-4))
    arms["protein_papl"] = Arm({"objective.papl.alpha": published(5.0)}, like="protein", rates=(1.5e-4, 3e-4, 6e-4))
    folded = Measure("proteins", lengths=published(list(range(200, 801, 100))), max_rows=published(100))
    folded = folded.but(judge=published("facebook/esmfold_v1"), eos_fill=True)
    # For proteins and code, setting the paper's figures beside the P2 rows is our choice.
    figures = {"masked, p2": {"foldability": 0.4243}, "PAPL, p2": {"foldability": 0.594}}
    tables["proteins"] = Table(
        title="Proteins",
        rows=_crossed({"protein": "masked", "protein_papl": "PAPL"}, folded, [], figures, claimed=True),
        primary=highest("foldability"),
        also=["plddt", "residue_entropy", "diversity"],
        curves=True,
    )

    # The paper's model has 0.5B parameters. That it is this one, and the corpus, are our choices.
    code = on_pod | {
        "init_from": "Qwen/Qwen2.5-Coder-0.5B",
        "data.train": in_data("code/train"),
        "objective.name": "masked",
    }
    code |= {"model.layers": 24, "model.width": 896, "model.heads": 14, "model.kv_heads": 2, "model.head_dim": 64}
    code |= {"model.mlp_width": 4864, "model.qk_norm": False, "model.qkv_bias": True, "train.steps": 100_000}
    arms["code"] = Arm(code, preset="qwen3_1p7b", rates=(3e-5, 1e-4, 3e-4))
    for name, form in (("code_papl", "paper"), ("code_papl_code", "code")):
        arms[name] = Arm(
            {"objective.papl.alpha": published(1.0), "objective.papl.form": form}, like="code", rates=(3e-5, 1e-4, 3e-4)
        )
    names = ["humaneval", "mbpp", "humaneval_infilling"]
    tasks = Measure("tasks", names=names, data=in_data("benchmarks"), allow_code=True, samples=10, temperature=0.8)
    figures = {
        "masked, p2": {"humaneval": 0.185, "humaneval/pass@10": 0.311, "mbpp": 0.176},
        "PAPL, p2": {"humaneval": 0.208, "humaneval/pass@10": 0.384, "mbpp": 0.167},
    }
    labels = {"code": "masked", "code_papl": "PAPL", "code_papl_code": "the code's form"}
    tables["code"] = Table(
        title="Code",
        rows=_crossed(labels, tasks, [], figures, claimed=True),
        primary=highest("humaneval"),
        also=["humaneval/pass@10", "mbpp", "humaneval_infilling"],
        curves=True,
    )
    return Study(title=TITLE, claim=CLAIM, arms=arms, tables=tables, topology="v5p-128")


def _text_arms(preset: str, text: dict[str, Any], rates: Sequence[float], alpha: Any) -> dict[str, Arm]:
    text = text | {"data.separate_documents": False, "objective.name": "masked"}
    return {
        "masked": Arm(text, preset=preset, rates=rates, tuning=(Measure("bound", max_rows=512), lowest("nelbo"))),
        "papl": Arm({"objective.papl.alpha": alpha}, like="masked", rates=rates),
    } | {name: Arm(changes, like="papl") for name, (_, changes) in VARIANTS.items()}


def _text_tables(
    samples: Measure, bound: Measure, more: list[str], figures: Mapping[str, Mapping[str, float]] | None = None
) -> dict[str, Table]:
    main = _crossed({"masked": "masked", "papl": "PAPL"}, samples, [bound], figures, claimed=True)
    labels = {"masked": "masked", "papl": "alpha 1"} | {name: label for name, (label, _) in VARIANTS.items()}
    shared: dict[str, Any] = {"primary": lowest("perplexity"), "also": [*TEXT_FIGURES, *more], "curves": True}
    return {
        "text": Table(title="Text, by planner", rows=main, **shared),
        "variants": Table(
            title="Alpha, tau and the two forms", rows=_crossed(labels, samples, [bound]), seeds=1, **shared
        ),
    }


def _crossed(
    labels: Mapping[str, str],
    decoded: Measure,
    others: list[Measure],
    figures: Mapping[str, Mapping[str, float]] | None = None,
    claimed: bool = False,
) -> list[Row]:
    """Each arm under each planner, against the plain loss under the same one. The claim is about P2."""
    return [
        Row(
            f"{label}, {planner}",
            arm,
            [decoded.but(planner=planner), *others],
            against=f"masked, {planner}",
            claimed=claimed and planner == "p2",
            paper=(figures or {}).get(f"{label}, {planner}", {}),
            series=label,
        )
        for planner in PLANNERS
        for arm, label in labels.items()
    ]
