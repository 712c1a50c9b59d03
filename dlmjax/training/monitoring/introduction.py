"""What a run says of itself before its first step."""

from pathlib import Path

import jax
from jax.sharding import AbstractMesh

from dlmjax.data.preview import describe_example, describe_fields
from dlmjax.display.console import Terminal
from dlmjax.models.lora import without_adapters
from dlmjax.models.params import count_params
from dlmjax.parallel import hosts
from dlmjax.training.monitoring.data_summary import describe_data
from dlmjax.training.setup.objective_choice import ignored_objective_keys
from dlmjax.training.setup.run import Run

_LEVERS = ("objective.t_range", "objective.weight_cap")


def introduce(run: Run, terminal: Terminal, cluster: AbstractMesh | None = None) -> None:
    """A dry run may be for a `cluster` that is elsewhere."""
    settings = run.settings
    mesh = run.program.mesh if cluster is None else cluster
    model = run.record.model
    axes = " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items() if size > 1)
    devices = _own_devices(mesh.size) if cluster is None else f"{mesh.size} device(s) of a cluster"
    # A notebook's output gets shared, so it should not name its author's folders.
    place = str(run.workdir).removeprefix(f"{Path.cwd()}/") if terminal.in_notebook else run.workdir
    terminal.say(
        f"Training {count_params(model):,} parameters with the {settings.objective.name} objective "
        f"({run.record.pattern.attention} attention) on {devices}{f' ({axes})' if axes else ''}, in {place}"
    )
    for line in describe_data(run):
        terminal.say(line)
    for line in describe_fields([manifest for part in run.corpora.selections for manifest in part.store.manifests]):
        terminal.say(line)
    row = run.corpora.first_row
    terminal.say(describe_example(row.tokens, int(row.is_prompt.sum()), run.tokenizer))
    # A preset's keys for one objective need no note under another, unless a user's will be compared with it.
    noted = {*settings.provenance["set"], *(_LEVERS if settings.objective.name == "custom" else ())}
    ignored = [key for key in ignored_objective_keys(settings.objective) if key in noted]
    if ignored:
        terminal.say(f"Note: the {settings.objective.name} objective does not read {', '.join(ignored)}.")
    if not (run.process.has_bound or run.process.has_sampler):
        terminal.say(f"Warning: there will be no validation. {run.process.lacks('bound and no sampler')}")
    if run.own.optimizer:
        terminal.say("Your optimizer is applied as it is: of the config's optimizer keys, only ema_decay is read.")
    for line in run.origin.describe(settings) if run.origin else []:
        terminal.say(line)
    if run.source:
        terminal.say(f"Starting from the weights, architecture and tokenizer of {settings.init_from}.")
        if run.source.config.mask_id != model.mask_id:
            terminal.say(f"The mask token is new: it gets the id {model.mask_id}, and starts at the mean embedding.")
            if model.lora and "embedding" not in model.lora.targets:
                terminal.say("Note: it will stay there, as lora.targets does not name the embedding.")
        if run.source.pattern.reads_previous_output != run.record.pattern.reads_previous_output:
            slot = "the output before it" if run.record.pattern.shift else "its own output"
            terminal.say(
                f"A masked slot will be read from {slot} (objective.shift), which these weights must first learn."
            )
    if model.classifier:
        labels = len(model.classifier.attributes) + len(model.classifier.spans)
        terminal.say(f"A classifier of {labels:,} labels is trained, and the model that it will guide is frozen.")
    if model.lora:
        adapters = count_params(model) - count_params(without_adapters(model))
        terminal.say(f"LoRA trains {adapters:,} of those parameters, and freezes the rest.")


def _own_devices(count: int) -> str:
    used = f"{count} of {jax.device_count()}" if count < jax.device_count() else count
    of_hosts = f" of {hosts.count()} hosts" if hosts.count() > 1 else ""
    return f"{used} {jax.default_backend()} device(s){of_hosts}"
