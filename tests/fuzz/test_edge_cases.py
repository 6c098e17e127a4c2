"""Small inputs that parsers are apt to get wrong. Those that only make one slow are in `growth`."""

import httpx2
import pyarrow
import pytest

from rollouts.common.errors import Refusal
from rollouts.credit import CreditSettings, Rewards, advantages
from rollouts.environments.agent.command import read_report
from rollouts.episode import Episode, Task
from rollouts.files import Problem, limits
from rollouts.files.table_reader import read_table
from rollouts.llm.dialects.native import NATIVE_DIALECTS
from rollouts.llm.endpoints import ModelError, Prompt
from rollouts.rewards import Grade, Reward, apply_reward
from tests.fuzz import oracles, seeds
from trainer.config import RunConfig
from trainer.process.journal import read_journal
from webapp.cli import main
from webapp.commands.config import read_values
from webapp.pages.transcripts import markup

HERMES = NATIVE_DIALECTS[0]


def test_calls_whose_arguments_python_takes_for_equal_keep_their_own():
    calls = [f'{{"name": "a", "arguments": {{"x":  {value}}}}}' for value in ("1", "true", "1.0")]
    found = HERMES.parse(f"<tool_call>[{', '.join(calls)}]</tool_call>", []).requests
    assert [one.text for one in found] == ['{"x":  1}', '{"x":  true}', '{"x":  1.0}']


def test_a_call_nested_about_as_deeply_as_python_allows_is_still_data():
    for depth in range(850, 1000):
        text = f'<tool_call>{{"name": "a", "arguments": {{"x": {"[" * depth}{"]" * depth}}}}}</tool_call>'
        assert len(HERMES.parse(text, []).requests) == 1


@pytest.mark.parametrize(
    "value", ["[" * 2000, "9" * 5000, f"{{a{'.a' * 100} = 1}}"], ids=["deep", "long", "key"]
)
def test_toml_that_python_cannot_hold_is_refused(tmp_path, value):
    (tmp_path / "run.toml").write_text(f"steps = {value}")
    with pytest.raises(Refusal, match="not valid TOML"):
        read_values(str(tmp_path / "run.toml"), [])
    with pytest.raises(Refusal, match="steps"):
        RunConfig.parse(read_values("demo", [f"steps={value}"])[0])


@pytest.mark.parametrize("before", [b"50%\r100%\r", b"Done.\r\n", b"\xef\xbb\xbf"])
def test_an_agents_report_may_follow_a_progress_bar_or_a_byte_order_mark(before):
    assert read_report(before + b'{"reward": 1}\r\n') == {"reward": 1}


@pytest.mark.parametrize("damage", [{"model": None}, {"model": {"name": "a"}}, {"detectors": {"a": 1}}])
def test_a_checkpoint_whose_config_is_damaged_is_refused(tmp_path, damage, capsys):
    manifest = {"step": 2, "config": seeds.TRAINED.stored() | damage, "positions": {}}
    (tmp_path / "turnlens.json").write_bytes(seeds.lines(manifest))
    assert main(["train", "demo", "--resume", str(tmp_path)]) == main(["eval", str(tmp_path)]) == 2
    assert capsys.readouterr().err.count("turnlens.json is damaged") == 2


def test_a_journals_number_that_no_float_holds_spoils_only_its_line(tmp_path):
    (tmp_path / "events").write_bytes(seeds.JOURNALS[0].replace(b'"end": 12', b'"end": ' + b"9" * 400))
    [problem] = [one for one in read_journal(tmp_path / "events") if isinstance(one, Problem)]
    assert str(problem) == "events, line 4: its end is negative, too large, or not a number"


def test_a_parquet_date_past_the_calendar_is_damage():
    data = seeds.parquet(when=pyarrow.array([2**31 - 1], pyarrow.date32()))
    with pytest.raises(Refusal, match="damaged"):
        read_table("file", data)
    with pytest.raises(Refusal, match="damaged"):
        oracles.surveys_of(data)


def test_a_trace_may_unfold_into_only_so_many_messages(monkeypatch):
    monkeypatch.setattr(limits, "BRANCH_MESSAGES", 8)
    nodes = [{"parent": n, "message": {"role": "user", "content": "a"}} for n in (None, 0, 1, 1, 1)]
    [file] = oracles.surveys_of(seeds.lines({"task": {}, "nodes": nodes[:4]}, {"task": {}, "nodes": nodes}))
    assert list(map(str, file.problems)) == ["line 2: its branches hold more than the limit of 8 messages"]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (b'"policy_version": 0', b'"policy_version": 2147483648'),
        (b'"index": 0', b'"index": 2147483648'),
        (b'"ids": [1', b'"ids": [2147483648'),
        (b'"start": 1', b'"start": 2'),
        (b'"judge"', b'"%s"' % (b"a" * 201)),
    ],
    ids=["version", "turn", "token", "span", "detector"],
)
def test_a_run_files_episode_that_cannot_be_stored_is_a_bad_record(good, bad):
    header, _, episode, end = seeds.RUN_FILES[0].splitlines()
    [file] = oracles.surveys_of(b"\n".join([header, episode, episode.replace(good, bad), end]))
    assert (file.episodes, [one.place for one in file.problems]) == (1, ["line 3"])


def test_a_run_files_nan_is_no_part_of_its_reward_sum():
    [file] = oracles.surveys_of(seeds.RUN_FILES[0].replace(b'"weight": 0.2', b'"weight": NaN'))
    assert (file.episodes, file.reward_sum) == (1, None)


@pytest.mark.parametrize("tokens", [-1, 10**400], ids=["negative", "huge"])
def test_a_reply_cannot_upset_the_spending_cap_with_its_usage(tokens):
    answer = {"choices": [{"message": {"content": "a"}}], "usage": {"prompt_tokens": tokens}}
    client = oracles._clients()[0]
    with pytest.raises(ModelError, match="not in the openai format"):
        client._parse(httpx2.Response(200, json=answer), client._prepare(Prompt("", "Well?", 20)))


def test_a_grade_whose_square_would_overflow_is_a_failed_score():
    class Huge(Reward):
        def grade(self, task, episode):
            yield Grade(1e200)

    [score] = apply_reward("huge", Huge(), Task(id="", prompt=""), Episode())
    assert (score.status, score.reason) == ("failed", "ValueError: the grade is 1e+200")


@pytest.mark.parametrize("estimator", ["turn", "outcome"])
def test_the_residue_of_large_rewards_is_no_signal(estimator):
    group = [Rewards((0.0,), outcome * 2**27) for outcome in (0.1 + 0.2, 0.3)]
    assert advantages(group, CreditSettings(estimator=estimator)) == [[0], [0]]


def test_code_is_shown_plain_once_its_lexer_is_out_of_time(monkeypatch):
    monkeypatch.setattr(markup, "_LEXING_SECONDS", -1)
    assert markup.verbatim("return 1 < 2", "python") == "return 1 &lt; 2"


@pytest.mark.parametrize(("length", "highlighted"), [(199, True), (200, False)])
def test_code_with_an_endless_word_is_shown_plain(length, highlighted):
    assert ("<span" in markup.verbatim(f"echo {'a' * length}", "bash")) == highlighted
