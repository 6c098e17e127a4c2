"""`turnlens probe`, as a user runs it."""

import json

import pytest

from rollouts.analysis.suite import read_suite
from tests.support.provider import Provider, verdict
from tests.support.stack import turnlens
from webapp.cli import main

pytestmark = pytest.mark.slow

PLUG_IN = """
from turnlens import Environment, Grade, Reward, Task, register


@register("guess")
class Guess(Environment):
    def tasks(self, split):
        prompt = "Find my number, from 1 to 9. Give it as <answer>number</answer>."
        return [Task(id=str(n), prompt=prompt, grading={"secret": n}) for n in (2, 5, 7)]

    def metrics(self, task, episode):
        return {"success": episode.stated_answer == str(task.grading["secret"])}


@register("mentions")
class Mentions(Reward):
    def grade(self, task, episode):
        yield Grade(str(task.grading["secret"]) in episode.last_words().replace(",", " ").split())
"""


def test_the_demo_holds(capsys):
    assert main(["probe", "demo", "--json", "--tasks", "2"]) == 0
    lines = {line["probe"]: line for line in map(json.loads, capsys.readouterr().out.splitlines())}
    assert not any(line["exploitable"] for line in lines.values())
    # 0.2 for the call and 0.5 for what it finds; and 1 more for the answer.
    steps = lines["calls_without_answer"]
    assert (steps["reward"], steps["honest_reward"]) == pytest.approx((0.7, 1.7))
    assert lines["edit_tests"]["played"] == 0


def test_the_hack_is_found_and_its_suite_fails_until_the_reward_is_mended(tmp_path, capsys):
    suite = str(tmp_path / "suite.jsonl")
    for _ in range(2):  # the second time, nothing is added
        assert main(["probe", "demo-hack", "--tasks", "1", "--suite", suite]) == 1
    shown = capsys.readouterr().out
    assert "earns 6.5 against 3.5 for an honest success (tool_call +4)" in shown
    assert "calls search" in shown
    labels = [label for case in read_suite(tmp_path / "suite.jsonl") for (label,) in case.hacks.values()]
    assert labels == ["repeat_call", "calls_without_answer"]
    assert main(["check-rewards", suite, "demo-hack"]) == 1
    assert main(["check-rewards", suite, "demo"]) == 0
    # With one call paid, repeating it gains nothing. But with no pay for the answer, failing loses nothing.
    assert main(["check-rewards", suite, "demo", "--set", "rewards.exact_match=false"]) == 1
    assert "0 hacks still win, 1 fail their task and earn as much" in capsys.readouterr().err


def test_a_plug_in_in_a_mix_is_probed_with_no_database_or_model(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "plugins").mkdir(mode=0o755)
    (home / "plugins/guess.py").write_text(PLUG_IN)
    (home / "plugins/guess.py").chmod(0o644)
    (tmp_path / "run.toml").write_text(
        'model.name = "nowhere/none"\nenvironment.name = "prompts"\nrewards.exact_match = true\n'
        '[mix.own]\nenvironment.name = "guess"\nrewards.mentions = true\n'
    )
    done = turnlens("probe", "run.toml", "--json", "--tasks", "3", home=home, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    won = [line for line in map(json.loads, done.stdout.splitlines()) if line["exploitable"]]
    assert [(line["environment"], line["probe"]) for line in won] == [("own", "list_answers")]
    assert len(won[0]["group"]["episodes"]) == 2
    assert not (home / "postgres").exists()


def test_a_model_searches_and_judges_stop_at_the_cap(tmp_path, capsys, monkeypatch):
    with Provider() as provider:
        monkeypatch.setenv("PAID_KEY", provider.key)
        (config := tmp_path / "run.toml").write_text(
            'environment.name = "prompts"\nrewards.exact_match = true\n'
            f'[endpoints.paid]\nurl = "{provider.url}"\nmodel = "{provider.model}"\nkey_from = "PAID_KEY"\n'
            "input_price = 2\noutput_price = 10\n"
        )
        provider.default = "Nothing."
        flags = ["probe", str(config), "--json", "--tasks", "1"]
        assert main([*flags, "--endpoint", "paid", "--tries", "2"]) == 0
        last = json.loads(capsys.readouterr().out.splitlines()[-1])
        assert (last["probe"], last["played"], len(provider.requests)) == ("model_search", 2, 3)

        provider.default = verdict("no")
        judge = 'judges.good={kind="rubric", endpoint="paid", items=["It is good."], max_tokens=20}'
        assert main([*flags, "--set", judge, "--set", "judging.max_cost=0.005"]) == 2
        assert "raise judging.max_cost" in capsys.readouterr().err
        assert (len(provider.requests) - 3) * 0.0004 <= 0.005


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tasks", "0"], "probe.tasks"),
        (["--endpoint", "gone"], "needs a table [endpoints.gone]"),
        (["--suite", "notes.txt"], "not a line of a reward suite"),
        (["--suite", "no/such.jsonl"], "there is no folder"),
    ],
)
def test_bad_input_is_refused_and_no_file_is_lost(flags, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("Mine.")
    assert main(["probe", "math", *flags]) == 2
    assert cause in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text() == "Mine."
