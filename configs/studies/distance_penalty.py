"""Distance Penalty and Adaptive Decay Sampling (Tang et al., arXiv:2305.04465)."""

from collections.abc import Mapping
from typing import Any

from dlmjax.studies import Arm, Math, Measure, Row, Study, Table, at_least, highest, in_data, published

TITLE = "Distance Penalty and Adaptive Decay Sampling"
CLAIM = (
    "Both methods together at 20 steps match or beat the base model at 2,000. The penalty beats plain post-training, "
    "injecting predicted noise beats replacing it, which beats neither, and more steps in the noisiest stage help. A "
    "higher weight or a wider range buys fluency and costs diversity."
)
WEIGHT, RANGE, OWN_NOISE, PREDICTED_NOISE = (
    f"objective.penalty.{key}" for key in ("weight", "range", "gamma1", "gamma2")
)
PLAIN = "plain post-training"
TWO_PASSES = "two passes, no penalty"
FIGURES = ["rouge2", "distinct2", "repetition", "length", "eos_rate"]

MAIN = {"base": "base", "plain": PLAIN, "two_passes": TWO_PASSES, "penalty": "penalty", "injection": "injection"}
SWEEPS = {
    "weight1": ("weight 1", {WEIGHT: 1.0}),
    "weight6": ("weight 6", {WEIGHT: 6.0}),
    "range3": ("range 3", {RANGE: 3.0}),
    "replacement": ("replacement", {OWN_NOISE: 0.0, PREDICTED_NOISE: 1.0}),
    "fresh_noise": ("injection's control: fresh noise", {PREDICTED_NOISE: 0.3, "objective.penalty.fresh_noise": True}),
}
SHARES = {"even": (1, 1, 1), "cleanest": (8, 1, 1), "middle": (1, 8, 1), "noisiest": (1, 1, 8)}
ATTRIBUTES = ["food=Italian", "food=Japanese", "area=riverside", "eatType=pub"]
SPANS = ["NP@0:4", "PP@3:6", "VP@1:6"]
JUDGE = "openai-community/gpt2-large"
# BERT-base's depth and width are the authors', and the layers are this project's.
BERT_BASE: dict[str, Any] = {
    "model.layers": published(12),
    "model.width": published(768),
    "model.heads": published(12),
    "optimizer.name": published("adamw"),
    "optimizer.learning_rate": published(1e-4),
    "data.tokenizer": "bpe:30522",
    "data.pack": False,
    "train.batch_size": 2048,
    "train.steps": 50_000,
    "mesh.data": -1,
    "mesh.fsdp": 1,
}
CONTINUOUS: dict[str, Any] = {
    "objective.name": "continuous",
    "objective.continuous.dim": 128,
    "objective.continuous.steps": published(2000),
    "objective.continuous.loss_aware": published(True),
}
POST_TRAINING = {"train.steps": 5000, "optimizer.warmup_steps": 100}


def laptop() -> Study:
    """Post-training of one converged model on E2E."""
    train, valid, test = (in_data(f"seq2seq/e2e.{split}.jsonl.gz") for split in ("train", "valid", "test"))
    base = {"data.train": train, "data.valid": valid, "data.seq_len": 96, "train.steps": 5000}
    base |= {"eval.every": 500, "eval.rows": 128, "eval.samples": 0, "log.tensorboard": False}
    post_training = {"train.steps": 120, "optimizer.warmup_steps": 10, "eval.every": 30}
    answers = Measure("generation", data=test, max_rows=192, batch_size=32, sampler="ads", steps=published(20))
    tuning = answers.but(data=valid, max_rows=128), highest("bleu2")
    weights = (0.1, 0.5, 2.0)
    rates = (0.0007, 0.002, 0.006)
    arms = {
        "base": Arm(base, preset="continuous", shared=True),
        "penalty": Arm(
            post_training, like="base", after="base", rates=rates, widen=1, sweep={WEIGHT: weights}, tuning=tuning
        ),
        "plain": Arm({WEIGHT: None}, like="penalty"),
        "two_passes": Arm({WEIGHT: 0.0}, like="penalty"),
    }
    return Study(title=TITLE, claim=CLAIM, arms=arms, tables=_laptop_tables(answers, weights))


def _laptop_tables(answers: Measure, weights: tuple[float, ...]) -> dict[str, Table]:
    shared: dict[str, Any] = {"primary": highest("bleu2"), "also": ["rouge2", "distinct2", "length"]}
    learned = at_least("bleu2", 0.55)
    consensus = answers.but(candidates=published(10), max_rows=64, batch_size=4)
    main = [
        Row(PLAIN, "plain", [consensus]),
        Row("penalty", "penalty", [consensus], claimed=True, headline=True),
        Row("base", "base", [consensus]),
    ]
    swept = [
        Row(TWO_PASSES, "two_passes", [answers], x=0, series="two passes"),
        *(
            Row(Math(f"penalty, $w = {x:g}$"), "penalty", [answers], config={WEIGHT: x}, x=x, series="two passes")
            for x in weights
        ),
        Row(PLAIN, "plain", [answers], series=PLAIN),
        Row("base", "base", [answers]),
    ]
    samplers = [
        Row(
            f"{name} {steps}",
            "plain",
            [answers.but(sampler=name.lower(), steps=steps)],
            against=f"Respace {steps}",
            claimed=name == "ADS",
            headline=(name, steps) == ("ADS", 20),
            x=steps,
            series=name,
        )
        for steps in (20, 5)
        for name in ("Respace", "ADS")
    ]
    slow = "base, Respace 200"
    samplers += [
        Row(slow, "base", [answers.but(sampler="respace", steps=200)], against=slow, series=slow),
        Row("penalty, ADS 20", "penalty", [answers], against=slow, series="penalty, ADS 20"),
    ]
    return {
        "penalty": Table(title="Post-training, by the consensus of 10 candidates", rows=main, bar=learned, **shared),
        "weights": Table(title="The penalty's weight, with one candidate", rows=swept, x_label="weight", **shared),
        "samplers": Table(
            title="Samplers, with one candidate, after plain post-training unless a row says otherwise",
            rows=samplers,
            x_label="steps",
            bar=learned,
            **shared,
        ),
    }


def paper() -> Study:
    sets = {"paraphrase": "qqp", "simplification": "wiki_auto", "stories": "roc", "questions": "quasar_t"}
    logged = {
        "paraphrase": {"bleu2": 0.414, "rouge2": 0.399, "distinct2": 0.646},
        "simplification": {"bleu2": 0.446, "rouge2": 0.476, "distinct2": 0.535},
    }
    judges = {"judge": JUDGE, "mauve_judge": JUDGE, "bertscore_judge": "FacebookAI/roberta-large"}
    arms = dict[str, Arm]()
    tables = dict[str, Table]()
    for task, name in sets.items():
        train, valid, test = (in_data(f"seq2seq/{name}.{split}.jsonl.gz") for split in ("train", "valid", "test"))
        data = {"data.train": train, "data.valid": valid, "data.seq_len": published(128)}
        answers = Measure("generation", data=test, candidates=published(10), **judges)
        arms |= _post_trained(task, data) | _other_arms(task, data)
        tables |= _generation_tables(task, answers, logged.get(task, {}))
    e2e = {"data.train": in_data("seq2seq/e2e.train.jsonl.gz"), "data.text_field": "response", "data.seq_len": 64}
    grammar = {"data.train": "builtin:grammar", "data.seq_len": 16}
    for task, data, controls, more in (("semantics", e2e, ATTRIBUTES, []), ("spans", grammar, SPANS, ["grammatical"])):
        arms |= _control_arms(task, data)
        tables[task] = _control_table(task, controls, more)
    return Study(title=TITLE, claim=CLAIM, arms=arms, tables=tables, topology="v5p-128")


def _post_trained(task: str, data: dict[str, Any]) -> dict[str, Arm]:
    base = f"{task}_base"
    changes = {"plain": {}, "penalty": {WEIGHT: published(2.0)}}
    return {base: Arm(BERT_BASE | CONTINUOUS | data, preset="base")} | {
        f"{task}_{name}": Arm(POST_TRAINING | own, like=base, after=base) for name, own in changes.items()
    }


def _other_arms(task: str, data: dict[str, Any]) -> dict[str, Arm]:
    outside = {
        f"{task}_{name}": Arm(BERT_BASE | data | {"objective.name": name, "decoding.block_size": None}, preset="base")
        for name in ("ar", "masked")
    }
    changes = {"two_passes": {WEIGHT: 0.0}, "injection": {PREDICTED_NOISE: 0.3}}
    changes |= {name: own for name, (_, own) in SWEEPS.items()}
    return outside | {f"{task}_{name}": Arm(own, like=f"{task}_penalty") for name, own in changes.items()}


def _generation_tables(task: str, answers: Measure, logged: Mapping[str, float]) -> dict[str, Table]:
    title = task.capitalize()
    ads = answers.but(sampler="ads", steps=20)
    also = [*FIGURES, "bertscore", "mauve", "perplexity", "entropy"]
    shared: dict[str, Any] = {"primary": highest("bleu2"), "also": also}
    against = {"base": "base", "plain": "base", "two_passes": PLAIN, "penalty": PLAIN, "injection": "penalty"}
    main = [
        Row(
            label,
            f"{task}_{arm}",
            [ads],
            against=against[arm],
            claimed=arm in ("penalty", "injection"),
            paper=logged if arm == "penalty" else {},
        )
        for arm, label in MAIN.items()
    ]
    samplers = {"2,000 steps": answers.but(sampler="ancestral")} | {
        f"{name} {steps}": answers.but(sampler=name.lower(), steps=steps)
        for steps in (20, 10)
        for name in ("Respace", "DDIM", "ADS")
    }
    crossed = [
        Row(f"{label}, {name}", f"{task}_{arm}", [measure], claimed=(arm, name) == ("penalty", "ADS 20"), series=label)
        for name, measure in samplers.items()
        for arm, label in MAIN.items()
    ]
    warm = answers.but(temperature=1.0)
    swept = [
        Row("penalty: weight 2, range 1", f"{task}_penalty", [ads]),
        Row("injection", f"{task}_injection", [ads]),
        *(Row(label, f"{task}_{arm}", [ads]) for arm, (label, _) in SWEEPS.items()),
        Row("ar", f"{task}_ar", [warm]),
        # The confidence planner would open the scored EOS padding first, and leave only a few words.
        Row("masked, 20 steps in random order", f"{task}_masked", [warm.but(steps=20, planner="random")]),
    ]
    shares = [
        Row("adaptive", f"{task}_penalty", [ads], against="even"),
        *(
            Row(name, f"{task}_penalty", [ads.but(shares=own)], against="even", claimed=name == "noisiest")
            for name, own in SHARES.items()
        ),
    ]
    return {
        task: Table(title=f"{title}: post-training, with ADS at 20 steps", rows=main, **shared),
        f"{task}_samplers": Table(title=f"{title}: samplers and steps", rows=crossed, **shared),
        f"{task}_shares": Table(title=f"{title}: the stage that gets most of 20 steps", rows=shares, **shared),
        f"{task}_sweeps": Table(title=f"{title}: sweeps and outside baselines", rows=swept, seeds=1, **shared),
    }


def _control_arms(task: str, data: dict[str, Any]) -> dict[str, Arm]:
    """Post-training moves the embeddings, so each model gets its own classifier."""
    arms = _post_trained(task, data)
    guide = {"objective.name": "classifier", "train.steps": 3 * POST_TRAINING["train.steps"]}
    return arms | {f"{name}_guide": Arm(guide, like=f"{task}_base", after=name) for name in arms}


def _control_table(task: str, controls: list[str], more: list[str]) -> Table:
    guided = Measure("control", controls=controls, max_rows=50, judge=JUDGE)
    samplers = {
        "ADS 20": guided.but(sampler="ads", steps=20),
        "DDIM 20": guided.but(sampler="ddim", steps=20, eta=0.0),
        "DDIM 200": guided.but(sampler="ddim", steps=published(200), eta=published(1.0)),
    }
    rows = [
        Row(
            f"{MAIN[arm]}, {name}",
            f"{task}_{arm}_guide",
            [measure],
            against=f"base, {name}",
            claimed=(arm, name) == ("penalty", "ADS 20"),
            series=MAIN[arm],
        )
        for name, measure in samplers.items()
        for arm in ("base", "plain", "penalty")
    ]
    unguided = samplers["ADS 20"].but(control_updates=0)
    rows.append(Row("base, unguided", f"{task}_base_guide", [unguided], against="base, ADS 20", series="base"))
    also = [*more, "distinct2", "perplexity", "entropy"]
    return Table(title=f"Control of {task}", rows=rows, primary=highest("control_success"), also=also)
