"""The five studies, really run for a few steps; and their paper scale, planned."""

import json

import pytest

from dlmjax.cli.main import main
from dlmjax.studies import measures
from dlmjax.studies.files import built_in_studies, load_study
from dlmjax.studies.results import measures_of
from tests.studies.data import write_data

TINY = ["--config.model.layers=1", "--config.model.width=32", "--config.optimizer.name=adamw", "--config.mesh.data=1"]


@pytest.mark.heavy
@pytest.mark.parametrize("name", built_in_studies())
def test_a_trial_fills_every_table(name, tmp_path, capsys):
    places = ["--data-dir", str(write_data(tmp_path / "data")), "--workdir", str(tmp_path / "work")]
    assert main(["reproduce", name, "--trial", "--json", *places, *TINY]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results["tables"]
    for table_name, table in results["tables"].items():
        assert (tmp_path / "work" / f"{table_name}.svg").exists()
        for row in table["rows"]:
            assert row["seeds"]["0"]["steps"] == 3
            assert isinstance(row["seeds"]["0"][table["primary"]], float), row["label"]


@pytest.mark.parametrize("name", built_in_studies())
def test_the_measures_at_paper_scale_pass_their_checks(name):
    asked = [one for table in load_study(name, "paper").tables.values() for one in measures_of(table)]
    measures.check(asked)
    assert any(map(measures.runs_code, asked)) == (name in ("pcd", "papl", "ctc_slack"))


@pytest.mark.slow
@pytest.mark.parametrize("name", built_in_studies())
def test_every_arm_at_paper_scale_fits_its_cluster(name, tmp_path, capsys):
    assert main(["reproduce", name, "--scale", "paper", "--dry-run", "--json", "--workdir", str(tmp_path)]) == 0
    outline = json.loads(capsys.readouterr().out)
    for arm, config in outline["configs"].items():
        assert main(["plan", "--config", config, "--topology", outline["topology"], "--estimate", "--json"]) == 0, arm
        assert json.loads(capsys.readouterr().out)["fits"], arm
