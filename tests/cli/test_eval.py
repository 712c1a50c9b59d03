import json

import pytest

from dlmjax.cli.main import main
from tests.evaluation.benchmark_files import scripted
from tests.helpers import write_jsonl


@pytest.fixture
def evaluate(capsys, trained):
    def run(*words, status=0):
        assert main(["eval", str(trained), *map(str, words), "--json"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


def test_outputs_are_measured_against_all_the_references_of_their_prompt(evaluate, monkeypatch, tmp_path):
    _, calls = scripted(monkeypatch, lambda prompt, _: "a b c" if prompt.startswith("one") else "a b x")
    pairs = [("one", "z z z"), ("one", "a b c"), ("two", "p q r")]
    data = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": prompt, "response": text} for prompt, text in pairs])
    found = evaluate("--data", data, "--measures", "bleu,rouge,distinct", "--steps", 2)
    assert found.pop("settings")["decoding"] == {"steps": 2}
    assert found == {"bleu2": 0.5, "rouge2": 0.5, "distinct2": 0.75, "words": 3}
    assert (len(calls[0]["prompts"]), calls[0]["steps"]) == (2, 2)


def test_running_text_is_cut_into_a_prompt_and_its_reference(evaluate, monkeypatch, tmp_path):
    _, calls = scripted(monkeypatch, lambda *_: "d e f.")
    data = write_jsonl(tmp_path / "text.jsonl", [{"text": "a b c d e f."}])
    assert evaluate("--data", data, "--measures", "bleu")["bleu2"] == 1
    evaluate("--data", data, "--measures", "bleu", "--prefix-ratio", 0)
    assert [(call["prompts"], call["temperature"]) for call in calls] == [(["a b c "], 0), ([""], 1)]


def test_a_sweep_counts_forward_passes_and_draws_them(evaluate, tmp_path):
    flags = "--measures distinct --limit 3 --max-new-tokens 8 --suppress-eos --no-stop-at-eos --attention bidirectional"
    found = evaluate(*flags.split(), "--sweep", "steps=2,8", "--plot", tmp_path / "new/sweep.png")["sweep"]
    assert [(point["decoding"], point["forward_passes"]) for point in found] == [({"steps": 2}, 2), ({"steps": 8}, 8)]
    assert (tmp_path / "new/sweep.png").read_bytes().startswith(b"\x89PNG")


def test_proteins_and_answers_are_reached_by_flags(evaluate, monkeypatch, tmp_path):
    scripted(monkeypatch, lambda _, index: ["ACDE", "ACCA"][index % 2])
    questions = write_jsonl(tmp_path / "q.jsonl", [{"uid": "a", "prompt": "Hi"}])
    answers = "--answers", "arena_hard", "--questions", questions, "--out", tmp_path / "mine.jsonl"
    found = evaluate("--lengths", 4, "--samples", 2, *answers)
    assert (found["residue_entropy"], found["diversity"], found["answers"]) == (pytest.approx(1.5), 0.5, 1)
    assert json.loads((tmp_path / "mine.jsonl").read_text())["model"] == "mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 4", "--steps sets decoding"),
        ("--sampler ddim", "belongs to continuous models"),
        ("--allow-code", "--allow-code needs --tasks"),
        ("--sweep steps=1,2", "--sweep needs --tasks or --measures"),
        ("--answers mt_bench", "needs --questions"),
        ("--tasks mbpp", "--allow-code"),
        ("--measures blue", "Did you mean bleu?"),
        ("--lengths 4 --sweep step=1,2", "Did you mean steps?"),
        ("--lengths 4 --sweep steps=1,0", "steps must be"),
        ("--lengths 4 --sweep steps=1,2 --steps 3", "given twice"),
        ("--lengths 4 --sweep steps=1,2 --plot a.txt", ".png"),
    ],
)
def test_mistakes_are_explained(evaluate, flags, message):
    assert message in evaluate(*flags.split(), status=2)
