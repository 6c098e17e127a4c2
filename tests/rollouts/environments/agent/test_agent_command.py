"""The agent environment's tasks, and its command as a real process."""

import contextlib
import datetime
import json
import os
import resource
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from benchmarks.common.deployment import is_alive
from rollouts.common.errors import Refusal
from rollouts.environments import Extras
from rollouts.environments.agent import Agent, settle_group
from rollouts.environments.agent.command import LONGEST_REPORT
from rollouts.environments.agent.report import Report
from rollouts.environments.servers import AgentCommand
from rollouts.files.table import Table
from tests.support import agents
from tests.support.playing import play_agent
from tests.support.stack import eventually

ROWS = [
    {"Task ID": n, "Question": f"Why {n}?", "dbName": "é", "on": datetime.date(2026, 1, 2)} for n in range(9)
]
LEAVES_A_DAEMON = """
    daemon = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600 & echo $! > pid"], start_new_session=True)
    daemon.wait()
"""


def built(folder, rows=ROWS, extras=None, **settings):
    settings = Agent.model_validate({"tasks": "tasks", "command": "python agent.py"} | settings)
    return settings.build({"tasks": Table.of("tasks", rows)}, extras or Extras(config_folder=folder))


def write_agent(folder, body):
    header = (
        f"import json, os, subprocess, sys, time\nsys.path.insert(0, {str(Path(agents.__file__).parent)!r})\n"
    )
    ask = "import agents\ndef ask(): agents.ask([{'role': 'user', 'content': '?'}])\n"
    (folder / "agent.py").write_text(header + ask + textwrap.dedent(body))


def daemon_lives(folder):
    with contextlib.suppress(psutil.NoSuchProcess):
        return is_alive(psutil.Process(int((folder / "pid").read_text())))
    return False


def play(folder, body, **settings):
    write_agent(folder, body)
    environment = built(folder, **settings)
    environment.open()
    return play_agent(environment, ["Because."], task=environment.tasks("train")[0])


def test_the_command_gets_the_row_as_written_and_no_secret_that_it_did_not_ask_for(tmp_path, monkeypatch):
    secrets = {
        "TURNLENS_TOKEN": "tl_short",
        "HF_TOKEN": "hf_" + "aB3dE5" * 6,
        "OPENAI_API_KEY": "sk-proj-" + "zY7xW9" * 8,
        "CACHE": "redis://me:s3cr3tPassw0rd@cache/0",
        "PGPASSWORD": "hunter2",
    }
    for name, value in (secrets | {"SEARCH_API_KEY": "k9J8h7G6f5D4s3A2", "CORPUS": "/data"}).items():
        monkeypatch.setenv(name, value)
    body = """
        ask()
        print("naïve", file=sys.stderr)
        print(json.dumps({"reward": 1, "row": json.load(sys.stdin), "env": dict(os.environ)}), end="\\n\\n")
    """
    state = play(tmp_path, body, variables=["SEARCH_API_KEY"]).state
    row, variables = state["report"]["row"], state["report"]["env"]

    assert row == ROWS[row["Task ID"]] | {"on": "2026-01-02"}
    assert state["log"] == "naïve\n"
    assert set(secrets.values()).isdisjoint(variables.values())
    assert variables["SEARCH_API_KEY"] == "k9J8h7G6f5D4s3A2"
    assert variables["CORPUS"] == "/data"
    assert variables["ANTHROPIC_API_KEY"] == variables["OPENAI_API_KEY"]


@pytest.mark.parametrize(
    ("ending", "reason", "cause"),
    [
        ("""print('{"reward": 1}'); sys.exit(3)""", "crashed", "exit status 3"),
        ("os.kill(os.getpid(), 9)", "crashed", "exit status 137"),
        ("print('All done!')", "crashed", "is not a JSON object: All done!"),
        ("pass", "crashed", "is missing"),
        ("""print('{"unavailable": "no Docker"}')""", "error", "no Docker"),
    ],
)
def test_a_report_counts_only_as_the_last_line_of_a_clean_exit(tmp_path, ending, reason, cause):
    episode = play(tmp_path, f"ask()\n{ending}")

    assert episode.stop_reason == reason
    assert cause in episode.state.get("failure", episode.state.get("error"))


@pytest.mark.parametrize(("reported", "paid"), [(-5, -5), (1, 0)])
def test_a_failed_agent_does_not_escape_the_penalty_that_it_reported(tmp_path, reported, paid):
    episode = play(tmp_path, f"ask()\nprint(json.dumps({{'reward': {reported}, 'success': 1}}))\nsys.exit(1)")
    settle_group(built(tmp_path), [episode])

    assert episode.stop_reason == "crashed"
    assert (Report.of(episode).reward, Report.of(episode).success) == ({"reward": paid}, 0)


@pytest.mark.parametrize(
    ("beyond", "failure"), [(0, None), (1, "its last line of output has more than 1,048,576 bytes")]
)
def test_a_report_has_a_limit_of_size(tmp_path, beyond, failure):
    length = LONGEST_REPORT + beyond - len('{"reward": 1, "diff": ""}')
    episode = play(tmp_path, f"ask()\nprint(json.dumps({{'reward': 1, 'diff': 'x' * {length}}}))")

    assert episode.state.get("failure") == failure


def test_a_flood_of_output_keeps_only_its_end(tmp_path):
    body = """
        ask()
        for stream in (sys.stdout, sys.stderr):
            stream.write("word " * 2_000_000 + "end\\n")
        print('{"success": true}')
    """
    state = play(tmp_path, body).state

    assert state["report"] == {"reward": {"reward": 1.0}, "success": 1.0}
    assert state["log"].endswith("word end\n")
    assert len(state["log"]) <= 20_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "reason"), [("print('{}')", "completed"), ("time.sleep(600)", "time_limit")]
)
def test_an_episode_ends_with_all_its_processes(tmp_path, ending, reason):
    seconds = 60.0 if reason == "completed" else 5.0
    episode = play(tmp_path, f"{LEAVES_A_DAEMON}    ask()\n    {ending}", timeout_seconds=seconds)

    assert episode.stop_reason == reason
    assert not daemon_lives(tmp_path)


@pytest.mark.slow
def test_an_agent_dies_with_a_trainer_that_is_killed(tmp_path, request):
    write_agent(tmp_path, f"{LEAVES_A_DAEMON}    open('ready', 'w')\n    time.sleep(600)")
    program = f"""
        from rollouts.environments import Extras
        from rollouts.environments.agent import Agent
        from rollouts.files.table import Table
        from tests.support.playing import play_agent
        tables = {{"tasks": Table.of("", [{{"n": 1}}, {{"n": 2}}])}}
        extras = Extras(config_folder={str(tmp_path)!r})
        agent = Agent(tasks="t", command="python agent.py").build(tables, extras)
        play_agent(agent, [], task=agent.tasks("train")[0])
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, cwd=request.config.rootpath, start_new_session=True) as trainer:
        try:
            eventually((tmp_path / "ready").exists)
        finally:
            os.killpg(trainer.pid, signal.SIGKILL)

    eventually(lambda: not daemon_lives(tmp_path))


def test_tasks_are_told_apart_by_their_whole_row(tmp_path):
    rows = [{"question": "How many rows?", "database": n // 2} for n in range(40)]
    environment = built(tmp_path, rows)
    train, held_out = (
        {task.grading["row"]["database"] for task in environment.tasks(one)} for one in ("train", "eval")
    )

    assert (len(train), len(held_out)) == (18, 2)
    assert train.isdisjoint(held_out)
    assert environment.tasks("train")[0].prompt == "How many rows?"
    assert json.loads(built(tmp_path, [{"a": 1}, {"a": 2}]).tasks("eval")[0].prompt).keys() == {"a"}


@pytest.mark.parametrize("others", [{}, {"domain": "airline"}])
def test_rows_that_only_name_their_task_are_told_apart_by_id(tmp_path, others):
    environment = built(tmp_path, [{"task_id": n, **others} for n in range(20)])

    assert [len(environment.tasks(one)) for one in ("train", "eval")] == [18, 2]


def test_a_held_out_row_is_not_trained_on_under_another_id(tmp_path):
    def rows(*ids):
        return Table.of("tasks", [{"answer": n % 2, "question": "Odd?", "id": n} for n in ids])

    agent = Agent(tasks="a", eval_tasks="b", command="python agent.py")
    built = agent.build({"tasks": rows(2, 3), "eval_tasks": rows(1)}, Extras(config_folder=tmp_path))

    assert [task.id for task in built.tasks("train")] == ["2"]


def test_a_row_with_what_json_text_cannot_hold_still_reaches_the_agent(tmp_path):
    rows = [{"question": f"{n} \ud83d", "score": float("nan"), "image": b"\xff"} for n in range(2)]
    (task,) = built(tmp_path, rows).tasks("train")

    assert task.prompt.endswith(" \ufffd")
    assert task.grading["row"] == {"question": task.prompt, "score": None, "image": "_w=="}


def test_agents_are_not_held_to_a_shells_limit_on_open_files(tmp_path):
    write_agent(tmp_path, "print('{}')")
    environment = built(tmp_path)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        with contextlib.ExitStack() as other_episodes:
            with contextlib.suppress(OSError):
                while True:
                    other_episodes.callback(os.close, os.dup(0))
            episode = play_agent(environment, [], task=environment.tasks("train")[0])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    assert episode.stop_reason == "completed"


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"extras": Extras()}, "only a config on the command line"),
        ({"agent": "mine"}, "name a registered agent, or"),
        ({"command": ""}, "name a registered agent, or"),
        ({"command": "", "agent": "mine"}, "no agent is registered as 'mine'"),
        ({"command": "no-such-program x"}, "there is no program 'no-such-program'"),
        ({"command": "python 'agent"}, "cannot be split into words"),
        ({"variables": ["UNSET_KEY"]}, "UNSET_KEY"),
        ({"rows": [{"id": 1, "n": 1}, {"id": 1, "n": 2}]}, "row 2: the id '1' already belongs"),
        (
            {
                "command": "",
                "agent": "a",
                "extras": Extras(agents={"a": AgentCommand(command=["sh"], folder="/no")}),
            },
            "its folder /no does not exist",
        ),
    ],
)
def test_an_agent_that_cannot_run_is_refused_before_any_episode(tmp_path, settings, problem):
    with pytest.raises(Refusal, match=problem):
        built(tmp_path, **settings).open()
