"""Times the whole driver against the bare step, and the quickstart's way to its first step."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import dlmjax
from dlmjax.bench import train, workload
from dlmjax.bench.sizes import STANDARD
from dlmjax.cli.huge_pages import restart_with_huge_pages
from dlmjax.training.step import Trainer

_WARMUP = 2


def driver_seconds(steps: int, checkpoint_every: int, workdir: Path) -> float:
    """Returns the time a step, from the end of the warm-up until the last checkpoint is on disk."""
    config = STANDARD.settings(devices=1).model_dump()
    config["data"] |= {"train": "builtin:python", "tokenizer": "bpe:4096"}
    config["train"]["steps"] = _WARMUP + steps
    config["eval"]["every"], config["checkpoint"]["every"] = 0, checkpoint_every
    step, started = Trainer.step, list[float]()

    def timed(self: Trainer, state: Any, batch: Any) -> Any:
        if len(started) == _WARMUP:
            state.counters.step.block_until_ready()
        started.append(time.perf_counter())
        return step(self, state, batch)

    with mock.patch.object(Trainer, "step", timed):
        dlmjax.train(config, workdir, quiet=True)
    return (time.perf_counter() - started[_WARMUP]) / steps


def seconds_to_first_step(workdir: Path, cache: Path) -> float:
    """From a new process and an empty workdir, so the tokenizer is trained and the corpus prepared too."""
    command = [sys.executable, "-m", "dlmjax", "train", "--config", "quickstart", "--workdir", str(workdir)]
    environment, metrics = os.environ | {"DLMJAX_COMPILE_CACHE": str(cache)}, workdir / "metrics.jsonl"
    start = time.perf_counter()
    with subprocess.Popen([*command, "--config.log.every=1"], env=environment, stderr=subprocess.DEVNULL) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            if process.poll() is not None:
                raise RuntimeError(f"{' '.join(command)} ended with {process.returncode} before its first step.")
            time.sleep(0.02)
        process.kill()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint-every", type=int, default=52)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cold, *warm = (seconds_to_first_step(folder / f"start{turn}", folder / "compiled") for turn in range(4))
        bare = {"step": train.TrainingWorkload(dlmjax.objectives.masked())}
        before = workload.time_in_turns(bare, args.steps // 4, _WARMUP)["step"]
        driven = driver_seconds(args.steps, args.checkpoint_every, folder / "run")
        after = workload.time_in_turns(bare, args.steps // 4)["step"]
    figures = {"driver_over_bare_step": statistics.mean(before + after) / driven}
    figures |= {"first_step_seconds_cold": cold, "first_step_seconds_warm": statistics.median(warm)}
    print(json.dumps(figures | workload.machine(), indent=2))


if __name__ == "__main__":
    restart_with_huge_pages()
    main()
