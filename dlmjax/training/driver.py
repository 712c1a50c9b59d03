"""The training loop."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
from ml_collections import ConfigDict

from dlmjax.config.files import load_config
from dlmjax.config.parsing import parse_settings
from dlmjax.data.pipeline import batches
from dlmjax.display.console import Terminal
from dlmjax.evaluation.unigram import unigram_entropy
from dlmjax.language_model import LanguageModel
from dlmjax.models.lora import without_adapters
from dlmjax.models.params import count_params
from dlmjax.objectives import Objective
from dlmjax.parallel.sharding import put_rows
from dlmjax.paths import PathLike, as_path
from dlmjax.training.build import ignored_objective_keys
from dlmjax.training.monitor import Monitor, is_due
from dlmjax.training.setup import Run, set_up
from dlmjax.training.step import TrainState
from dlmjax.training.validation import Validation, Validator
from dlmjax.workdir.checkpoints import CheckpointWriter
from dlmjax.workdir.metrics import MetricsWriter
from dlmjax.workdir.record import write_record

Config: TypeAlias = ConfigDict | Mapping[str, Any] | PathLike


@dataclasses.dataclass(frozen=True)
class Outcome:
    model: LanguageModel
    validation: Validation | None
    """The last one, if this call made any."""


def train(
    config: Config, workdir: PathLike, objective: Objective | None = None, *, quiet: bool = False
) -> LanguageModel:
    """Trains a model, or resumes its training, and returns it.

    Ctrl-C and SIGTERM finish the step and save it before they take effect.

    Args:
      config: from `dlmjax.load_config`, a nested dict of the keys to change, or a preset's or file's name.
      workdir: where the run is kept.
      objective: your own, in place of the one that the config names.
      quiet: print nothing.
    """
    return run_training(config, workdir, objective, Terminal(quiet)).model


def run_training(config: Config, workdir: PathLike, objective: Objective | None, terminal: Terminal) -> Outcome:
    settings = parse_settings(config if isinstance(config, ConfigDict | Mapping) else load_config(config))
    if (custom := settings.objective.custom if objective is None else objective) is not None:
        own = settings.objective.model_copy(update={"name": "custom", "custom": custom})
        settings = settings.model_copy(update={"objective": own})
    run = set_up(settings, as_path(workdir), terminal.say)
    baseline = unigram_entropy(run.corpora.selections, run.tokenizer.vocab_size)
    _introduce(run, terminal)

    with jax.set_mesh(run.trainer.mesh):
        state = run.first_state()
        if run.first_step == settings.train.steps:
            terminal.say("The run is already finished. Raise train.steps to extend it.")
            return Outcome(run.model(state.params), None)
        write_record(run.workdir, run.record, run.tokenizer, is_new=not run.origin or run.origin.kind == "fork")
        state, validation = _take_steps(run, state, terminal)
    if validation is not None:
        terminal.say(f"Finished with a {validation.summary()}; the corpus's unigram entropy is {baseline:.3f}.")
    return Outcome(run.model(state.params), validation)


def _take_steps(run: Run, state: TrainState, terminal: Terminal) -> tuple[TrainState, Validation | None]:
    settings, first, last = run.settings, run.first_step, run.settings.train.steps
    validate, validation = Validator(run), None
    with (
        _deferred_signals() as signals,
        CheckpointWriter(run.workdir, settings.checkpoint.keep) as checkpoints,
        MetricsWriter(run.workdir, first, settings.log.tensorboard) as writer,
        batches(
            run.stream, settings.train.batch_size, run.record.row_at(first), last - first, settings.data.threads
        ) as data,
        terminal.progress() as show,
    ):
        monitor = Monitor(settings, writer, show, terminal.say)
        for step in range(first + 1, last + 1):
            batch = next(data, None)
            if batch is None:
                raise RuntimeError(f"The data pipeline ended before step {step}.")
            state, metrics = run.trainer.step(state, put_rows(batch, run.trainer.mesh))
            monitor.submit(step, metrics)

            stopping = step == last or bool(signals)
            evaluating = is_due(step, settings.eval.every, last)
            saving = stopping or is_due(step, settings.checkpoint.every, last)
            if evaluating or saving or step == first + 1:
                monitor.catch_up()
                try:
                    # Records come first, so that a kill just after the save loses none of them.
                    if evaluating:
                        validation = validate(state, step, writer)
                        terminal.say(f"Step {step}: {validation.summary()}")
                except Exception:
                    saving = True  # A fault in validation must not cost the training before it.
                    raise
                finally:
                    # Saves during a run of skipped steps could push the last good checkpoint out.
                    if saving and (stopping or not monitor.skipped_in_a_row):
                        writer.flush()
                        checkpoints.save(step, state._asdict())
                monitor.restart_clock()
            if stopping:
                break
    if signals and step < last:
        terminal.say(f"Saved step {step}. The same command resumes from it.")
        raise KeyboardInterrupt if signals[0] == signal.SIGINT else SystemExit(128 + signals[0])
    return state, validation


def _introduce(run: Run, terminal: Terminal) -> None:
    settings, mesh, model = run.settings, run.trainer.mesh, run.record.model
    axes = " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items() if size > 1)
    devices = f"{mesh.size} of {jax.device_count()}" if mesh.size < jax.device_count() else mesh.size
    tokens = sum(selection.tokens for selection in run.corpora.selections)
    epochs = settings.train.steps * settings.train.batch_size / sum(map(len, run.corpora.train))
    terminal.say(
        f"Training {count_params(model):,} parameters with the {settings.objective.name} objective "
        f"({run.record.pattern.attention} attention) on {devices} {jax.default_backend()} device(s)"
        f"{f' ({axes})' if axes else ''}, in {run.workdir}"
    )
    terminal.say(
        f"{settings.train.steps:,} steps of {settings.train.batch_size} x {settings.data.seq_len} tokens: "
        f"{epochs:.3g} epoch(s) of {tokens:,} tokens, with a vocabulary of {run.tokenizer.vocab_size:,}"
    )
    if ignored := ignored_objective_keys(settings.objective):
        terminal.say(f"Note: the {settings.objective.name} objective does not read {', '.join(ignored)}.")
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
    if model.lora:
        adapters = count_params(model) - count_params(without_adapters(model))
        terminal.say(f"LoRA trains {adapters:,} of those parameters, and freezes the rest.")


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM for the loop to act on. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
