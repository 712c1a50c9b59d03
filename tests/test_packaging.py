import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ONE_DEVICE, read_metrics

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def test_an_installed_wheel_runs_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT], check=True)
    environment = ONE_DEVICE | {"PYTHONPATH": os.fspath(site)}
    where = "from dlmjax.config.files import presets; print(presets()['quickstart'])"
    assert str(site) in subprocess.check_output([sys.executable, "-c", where], cwd=tmp_path, env=environment, text=True)
    command = [
        site / "bin/dlmjax",
        "train",
        "--config",
        "quickstart",
        "--config.train.steps=2",
        "--config.eval.every=0",
    ]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert read_metrics(tmp_path / "runs/quickstart")[-1]["step"] == 2


def test_the_quickstart_beats_the_unigram_model_and_the_manuals_examples_run(tmp_path):
    def run(*words):
        environment = ONE_DEVICE | {"XLA_FLAGS": ""}
        return subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True)

    demo = run("-m", "dlmjax", "train", "--config", "quickstart")
    bound, error, unigram = map(
        float, re.search(r"Finished.* (\S+) ± (\S+) .*entropy is (\S+)\.", demo.stderr).groups()
    )
    assert bound + 3 * error < unigram - 0.5
    assert "Sample 1" in demo.stdout

    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        if blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            done = run("-c", "\n".join(blocks))
            assert done.returncode == 0, f"{page.name}: {done.stderr}"
