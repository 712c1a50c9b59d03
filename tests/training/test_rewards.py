"""The built-in rewards, a user's, and what a faulty one is told."""

import sys

import numpy as np
import pytest

from dlmjax import UsageError
from dlmjax.data.chat import ChatFormat
from dlmjax.data.tokenizer_specs import byte_tokenizer
from dlmjax.training.rewards import Attempt, check_signature, find_reward, number_match, rewards_of, task_reward
from dlmjax.training.setup.rollout_plan import Texts
from tests.helpers import EOS

ATTEMPTS = [Attempt("1+1=", "2", "2"), Attempt("1+2=", "four", "3"), Attempt("2+2=", " 04 ", "4")]


@pytest.mark.parametrize(
    ("answer", "reference", "is_right"),
    [
        ("She pays $1,200.00.", "600*2=1200\n#### 1,200", True),
        (r"\boxed{18}, after 2 steps", "#### 18", True),
        ("It is 18, or maybe 19", "#### 18", False),
        ("so 20-18", "18", True),
        ("it falls to -18", "18", False),
        ("the values 1,2", "2", True),
        ("", "0", False),
    ],
)
def test_the_final_numbers_are_compared(answer, reference, is_right):
    assert number_match([""], [answer], [reference]) == [is_right]


def test_a_tasks_checker_is_a_reward():
    assert rewards_of(task_reward("task:addition"), ATTEMPTS, "Now").tolist() == [1, 0, 1]


def test_only_run_python_runs_an_answer(tmp_path):
    answer = f"Here:\n```python\nopen({str(tmp_path / 'ran')!r}, 'w')\ndef double(x): return 2 * x\n```"
    attempts = [Attempt("1,2>3=", answer, f"assert double(2) == {value}") for value in (4, 5)]
    for reward in (find_reward("number", None), task_reward("task:countdown")):
        rewards_of(reward, attempts, "Now")
    assert not (tmp_path / "ran").exists()
    assert rewards_of(find_reward("run_python", None), attempts, "Now").tolist() == [1, 0]
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda prompts, answers: [int(answer) for answer in answers], r"raised ValueError.*test_rewards.py, line \d+"),
        (lambda prompts, answers: (int(answer) for answer in answers), "raised ValueError"),
        (lambda prompts, answers: [answer == "four" and sys.exit() for answer in answers], "raised SystemExit"),
        (lambda prompts, answers: np.array([1, np.nan, 1]), "returned .*nan.*no finite number"),
        (lambda prompts, answers: [1, None, 1], "returned None"),
        (lambda prompts, answers: [1, "1", 1], "returned '1'"),
        (lambda prompts, answers: [1, 1e300, 1], r"returned 1e\+300"),
    ],
)
def test_a_faulty_reward_is_shown_with_the_answer_that_caused_it(reward, message):
    with pytest.raises(UsageError, match=f"At step 3 the reward {message}.*\n  prompt: '1\\+2='\n  answer: 'four'"):
        rewards_of(reward, ATTEMPTS, "At step 3")


@pytest.mark.parametrize("returned", [1.0, np.float32(1), None, [1.0], "abc"])
def test_a_reward_returns_one_number_for_each_answer(returned):
    with pytest.raises(UsageError, match="one number for each answer"):
        rewards_of(lambda prompts, answers: returned, ATTEMPTS, "Now")


def test_a_users_file_is_checked_before_any_training(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def same(prompts, answers, references): return [a == b for a, b in zip(answers, references)]")
    assert rewards_of(find_reward(f"{file}:same", None), ATTEMPTS, "Now").tolist() == [1, 0, 0]
    faults = {file: "must define reward", tmp_path / "no.py": "does not exist", "numbr": "Did you mean number"}
    for name, message in (faults | {"custom": r"Trainer\(..., reward=...\)"}).items():
        with pytest.raises(UsageError, match=message):
            find_reward(str(name), None)
    for wrong in (lambda answer: 1, "number"):
        with pytest.raises(UsageError, match="must be a function of"):
            check_signature(wrong, "The reward")


def test_a_reward_reads_one_message_without_its_template_and_an_answer_without_its_end():
    tokenizer = byte_tokenizer()
    chat = ChatFormat(tokenizer)
    texts = Texts(tokenizer, (EOS, ord("!")), ord("_"), chat.around_message())
    turns = [{"role": role, "content": "1+1="} for role in ("user", "assistant", "user")]
    assert texts.prompt(np.array(chat.prompt(turns[:1]))) == "1+1="
    assert texts.prompt(np.array(chat.prompt(turns))) == "User: 1+1=\nAssistant: 1+1=\nUser: 1+1=\nAssistant:"
    assert texts.answer(np.array([1]), np.array(list(b"a_b!c"))) == "ab"
