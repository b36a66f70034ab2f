"""Reward functions: those that ship, the arguments of users' own, and their failures."""

import math
import sys

import numpy as np
import pytest

import ultrajax
from ultrajax import InputError
from ultrajax.config.tasks import GrpoConfig
from ultrajax.data.prompts import Prompt
from ultrajax.training.tasks.rewards import Completion, Rewards


def scores(rewards, groups, **keys):
    """`groups` are each a record and its completions' texts."""
    completions = []
    for line, (record, texts) in enumerate(groups, start=1):
        prompt = Prompt(np.ones(1, np.int32), {"prompt": "Q"} | record, f"a.jsonl, line {line}")
        completions += [Completion(prompt, text, [*text.encode()]) for text in texts]
    return Rewards(GrpoConfig(rewards=rewards, **keys))(completions, step=7)


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("exact_match", "Oslo", [" Oslo\n", "<think>Bern?</think>Oslo"], ["oslo", "Oslo.", ""]),
        ("exact_match", ["a", 2], ["<answer> a </answer>", r"so \boxed{2}."], ["a 2", "['a', 2]"]),
        ("numeric", 1234, ["It is $1,234.", "1234.0", r"\boxed{1234} in 2 ways"], ["1234 or 5"]),
        ("numeric", "2 + 3 = 5\n#### -5", ["x = -5", "\N{MINUS SIGN}5", "-$5"], ["5", "10-5", "-"]),
        ("numeric", 0.5, ["1/2", r"\frac{1}{2}", ".5", "5e-1"], ["0.51", "so.5", "1/0"]),
        ("numeric", 1 / 3, ["2/6"], ["0.33", "9" * 5000, "1e999"]),
        ("numeric", 10**20, [f"{10**20}"], [f"{10**20 + 1}"]),
        (
            "numeric",
            42,
            ["#### Step 1\nSo it is 42.", "\\boxed{42}\n#### Check 2\nYes.", "#### 42\nin 3 steps"],
            ["#### Step 42\nSo it is 7.", "#### 7\nnot 42", "42 #### 7 apples\n"],
        ),
        ("numeric", 1234, [r"\boxed{1{,}234}", r"1,\!234", r"1\,234"], [r"\boxed{5{,}234}"]),
        ("numeric", r"\frac{-1}{2}", ["-0.5", r"-\frac12"], ["2", r"\frac{-3}{2}"]),
        (
            "exact_match",
            r"\frac{\sqrt{3}}{2}",
            [r"So \boxed{\frac{\sqrt{3}}{2}}.", r"<answer>\boxed{\frac{\sqrt{3}}{2}}</answer>"],
            [r"\boxed{\frac{\sqrt{3}}{2}", r"\boxed{\frac{\sqrt{3}}{2}} or } \boxed{1}"],
        ),
        ("exact_match", r"\{1", [r"\boxed{\{1} {a}"], [r"\boxed{1}"]),
        ("numeric", 0, ["0", "1,2,0"], ["none", "1,000"]),
        (
            "format",
            None,
            ["<think>a\nb</think>\n4"],
            ["4", "<think>a</think>", "x<think></think>4"],
        ),
    ],
)
def test_the_shipped_rewards(reward, answer, right, wrong):
    found = scores([reward], [({"answer": answer}, right + wrong)])
    assert found.values == [[1]] * len(right) + [[0]] * len(wrong)


def test_the_shipped_rewards_follow_their_keys_and_name_a_missing_answer():
    groups = [({"sum": 4}, ["4"]), ({"answer": 4}, ["4"]), ({"sum": "four"}, ["4"])]
    found = scores(["numeric", "format"], groups, answer_field="sum", format_pattern=r"\d")
    assert found.values[0] == [1, 1] and found.faults[0] is None
    assert "no field 'sum' (training.task.answer_field), for a.jsonl, line 2" in found.faults[1]
    assert "'four' holds no number" in found.faults[2]


def test_a_function_gets_trls_arguments_and_cannot_spoil_a_record():
    seen = {}

    def spy(prompts, completions, trainer_state, log_metric, **more):
        seen.update(
            more, prompts=repr(prompts), completions=completions, at=trainer_state.global_step
        )
        prompts[1].clear()
        log_metric("calls", 1)
        return np.array([1, 2])

    async def only_what_it_names(completions):
        return [None, True]

    messages = [{"role": "user", "content": "Hi"}]
    groups = [({"level": 3}, ["a"]), ({"prompt": messages, "tests": ["t"]}, ["b"])]
    found = scores([spy, only_what_it_names], groups)
    assert found == ([[1, None], [2, 1]], [None, None], {"calls": [1]})
    assert seen == {
        "prompts": repr(["Q", messages]),
        "completions": ["a", [{"role": "assistant", "content": "b"}]],
        "completion_ids": [[97], [98]],
        "level": [3, None],
        "tests": [None, ["t"]],
        "at": 7,
    }
    assert messages


def test_a_failure_costs_only_its_own_completion():
    def parse(completions):
        return [None if text == "none" else float(text) for text in completions]

    groups = [({"id": "x"}, ["1", "one", "nan"]), ({"id": "y"}, ["inf", "none", "2"])]
    values, faults, _ = scores([parse], groups)
    assert values == [[1], [None], [None], [None], [None], [2]]
    assert faults[0] is faults[5] is None
    assert faults[1].startswith("The reward parse raised ValueError: could not convert")
    assert faults[2] == (
        "The reward parse returned nan, for a.jsonl, line 1: {'prompt': 'Q', 'id': 'x'}, and the "
        "completion 'nan'."
    )
    assert "returned inf" in faults[3] and "Every reward returned None" in faults[4]


def test_a_completion_that_exits_when_a_reward_runs_it_does_not_end_the_run():
    def run(completions):
        return [float(text) if text.isdigit() else sys.exit(0) for text in completions]

    async def run_later(completions):
        return run(completions)

    for reward in (run, run_later):
        values, faults, _ = scores([reward], [({}, ["exit()", "2"])])
        assert values == [[None], [2]] and "SystemExit" in faults[0]


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        ([1], "1 values for 2"),
        (1.0, "TypeError"),
        (["1", "2"], "returned '"),
        ([1e30] * 2, "1e+30"),
    ],
)
def test_what_is_no_number_for_each_completion_is_a_failure(result, fault):
    assert all(fault in each for each in scores([lambda: result], [({}, ["a", "b"])]).faults)


def test_rewards_are_found_by_name(tmp_path):
    ultrajax.register("reward", "test_pi")(lambda completions: [math.pi])
    (tmp_path / "mine.py").write_text("def size(completions): return [len(completions[0])]\nn = 1")
    mine = f"{tmp_path}/mine.py"
    assert scores(["test_pi", f"{mine}:size"], [({}, ["abc"])]).values == [[math.pi, 3]]
    twice = Rewards(GrpoConfig(rewards=["format", f"{mine}:size", f"{mine}:size"]))
    assert twice.names == ["format", "size_1", "size_2"]
    for name, fault in [("exact", "is not"), (f"{mine}:no", "cannot be"), (f"{mine}:n", "not a f")]:
        with pytest.raises(InputError, match=f"training.task.rewards: .* {fault}"):
            scores([name], [])
