import csv
import io
import json
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
import scipy.stats
from markdown_it import MarkdownIt

from benchmarks.results import DOCS, page
from dlmjax.studies import tables
from dlmjax.studies.comparison import difference, verdict
from dlmjax.studies.files import built_in_studies
from dlmjax.studies.plots import plot

HOSTILE = r"=a|b *c* _d_ $e$ <f> & 50% \g {h} [i](j) `k`"


def table(baseline, other, label="other", lower_is_better=True, x=None):
    def row(label, values, against):
        seeds = {str(seed): {"run": "r", "loss": value} for seed, value in enumerate(values) if value is not None}
        return {
            "label": label,
            "series": label,
            "x": x,
            "against": against,
            "claimed": True,
            "paper": {},
            "seeds": seeds,
        }

    rows = [row("base", baseline, None), row(label, other, "base")]
    shape = {"title": label, "primary": "loss", "also": [], "seeds": len(baseline), "x_label": "", "curves": False}
    return shape | {"lower_is_better": lower_is_better, "rows": rows}


def results(one):
    return {"title": "T", "claim": "C", "cost": {}, "runs": {}, "tuning": {}, "tables": {"main": one}}


@pytest.mark.parametrize("seeds", [2, 3, 7])
def test_the_interval_is_scipys_paired_one(seeds):
    baseline, other = np.random.default_rng(seeds).normal(size=(2, seeds))
    one = table(baseline, other)
    interval = scipy.stats.ttest_rel(other, baseline).confidence_interval(0.95)
    assert difference(one, one["rows"][1]) == pytest.approx((np.mean(other - baseline), *interval))


def test_a_paper_is_cited_only_by_a_study_with_a_claim():
    found = results(table([1.0], [2.0]))
    assert "**The paper:** C" in tables.markdown(found)
    assert "The paper:" not in tables.markdown(found | {"claim": ""})


def test_only_seeds_that_both_rows_have_are_paired():
    one = table([1.0, 5.0, None], [None, 4.0, 9.0])
    assert difference(one, one["rows"][1]) == (-1, None, None)


@pytest.mark.parametrize(
    ("other", "lower_is_better", "expected"),
    [
        ([0.9, 1.89, 2.91], True, "same direction"),
        ([0.9, 1.89, 2.91], False, "opposite direction"),
        ([1.1, 2.11, 3.09], False, "same direction"),
        ([0.9, 1.5, 2.99], True, "inconclusive"),
    ],
)
def test_a_verdict_needs_an_interval_on_one_side(other, lower_is_better, expected):
    one = table([1.0, 2.0, 3.0], other, lower_is_better=lower_is_better)
    assert verdict(difference(one, one["rows"][1]), lower_is_better) == expected
    assert expected in tables.grid(one)[2]


def test_a_label_stays_text_in_markdown():
    tokens = MarkdownIt("commonmark").enable("table").parse(tables.markdown(results(table([1.0], [2.0], HOSTILE))))
    texts = [[(child.type, child.content) for child in token.children] for token in tokens if token.children]
    assert texts.count([("text", HOSTILE)]) == 2  # The title and the cell.


def test_a_label_stays_text_in_latex_and_csv():
    found = results(table([1.0, 2.0], [2.0, 4.0], HOSTILE))
    assert (
        r"=a\textbar{}b {*}c{*} \_d\_ \$e\$ \textless{}f\textgreater{} \& 50\% "
        r"\textbackslash{}g \{h\} {[}i{]}(j) `k` & 3.000" in tables.latex(found)
    )
    line = list(csv.DictReader(io.StringIO(tables.comma_separated(found))))[1]
    assert (line["row"], line["mean"], line["difference"], line["seed_1"]) == ("'" + HOSTILE, "3.0", "1.5", "4.0")


@pytest.mark.parametrize("x", [None, 1])
def test_a_label_stays_text_in_a_plot(x):
    assert HOSTILE in ElementTree.fromstring(plot(table([1.0], [2.0], HOSTILE, x=x), {})).itertext()


def test_the_manuals_tables_are_made_from_its_raw_figures():
    assert page() == (DOCS / "results.md").read_text(encoding="utf-8")
    for name in built_in_studies():
        results = json.loads((DOCS / "results" / f"{name}.json").read_bytes())
        assert f"made from results/{name}.json" in page()
        assert not results["trial"]
        assert all(len(row["seeds"]) == table["seeds"] for table in results["tables"].values() for row in table["rows"])
