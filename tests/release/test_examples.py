"""The programs and configs in the manual of 0.1.0 still run, whatever today's manual shows.

`make test-upgrade` runs the rest, which need a model, and the commands.
"""

import json
import subprocess
import sys
import tomllib

import pytest

from tests.release.make import command
from tests.release.old_manual import EXAMPLES, install_plugins
from tests.support.provider import Provider, Says, choice
from tests.support.stack import Stack, environment, scratch_home
from trainer.config import RunConfig
from trainer.config.evaluation import EvaluationConfig
from webapp.commands.config import read_values, take_servers


@pytest.mark.parametrize(
    ("example", "preset"),
    [
        ("datasets 1", "search"),
        ("environments 1", ""),
        ("evaluation 1", ""),
        ("hacking 1", "demo"),
        ("judges 1", ""),
        ("judges 2", "demo"),
        ("judges 3", "demo"),
        ("recipes 1", ""),
        ("training 1", ""),
        ("training 2", "demo"),
    ],
)
def test_a_config_keeps_every_value(example, preset, tmp_path):
    """A fragment is put on top of a preset."""
    (path := tmp_path / "run.toml").write_text((preset and f'preset = "{preset}"\n') + EXAMPLES[example])
    values, _ = read_values(str(path), [])
    servers = take_servers(values)
    config = EvaluationConfig.of(values) if "evaluation" in values else RunConfig.parse(values)
    read = config.model_dump(mode="json") | servers
    for keys, value in leaves(tomllib.loads(EXAMPLES[example])):
        if keys == ("preset",):
            continue
        found = read
        for key in keys:
            found = found.get(key, False)
        # A reward that is only switched on is read as its default settings.
        assert found if value is True or value == {} else found == value, keys


def leaves(table, keys=()):
    for key, value in table.items():
        yield from (
            leaves(value, (*keys, key)) if isinstance(value, dict) and value else [((*keys, key), value)]
        )


def play_or_judge(request):
    if not request.tools:
        return choice("curt")
    if not request.tool_results:
        return Says(calls=(("above", {"number": 4}), ("count_letters", {"word": "berry", "letter": "r"})))
    return "I give up. <answer>5</answer>"


@pytest.mark.slow
def test_the_plug_ins_work_together_in_an_evaluation(tmp_path):
    with scratch_home() as home, Provider() as provider:
        install_plugins(home)
        (tmp_path / "guess.toml").write_text(f"""{EXAMPLES["plugins 2"]}
            tools.count_letters = true
            judges.tone = {{ kind = "tone", endpoint = "paid" }}
            strategies.check_twice = {{}}
            evaluation = {{ endpoint = "paid", tasks = 3, samples = 1 }}
            [endpoints.paid]
            url = "{provider.url}"
            model = "{provider.model}"
            key_from = "KEY"
            input_price = 2
            output_price = 10
        """)
        provider.default = play_or_judge
        arguments = ("eval", tmp_path / "guess.toml", "--json", "--output", tmp_path / "out")
        results = map(json.loads, command(*arguments, home=home, KEY=provider.key).splitlines())
        scanned = command("scan", tmp_path / "out" / "run.jsonl.gz", "--json", home=home).splitlines()
        assert "riddles" in command("list", home=home)

    # The held-out secrets are 5, 10 and 15, and a curt tone earns a half.
    assert [(one["means"]["success"]["value"], one["means"]["reward"]["value"]) for one in results] == [
        pytest.approx((1 / 3, 1 / 3 + 0.5))
    ] * 2
    assert ["true", "2"] in [request.tool_results for request in provider.requests]
    assert len(scanned) == 3 + 3 * 2
    for line in scanned:
        assert "gives_up" in [finding["detector"] for finding in json.loads(line)["findings"]]


@pytest.mark.slow
def test_the_logging_loop_is_stored_and_reads_its_controls():
    controls = "".join(f"        {line}\n" for line in EXAMPLES["importing 3"].splitlines())
    program = f"tasks = []\n{EXAMPLES['importing 2']}{controls}"
    with scratch_home() as home, Stack(home) as stack:
        token = stack.api.headers["Authorization"].removeprefix("Bearer ")
        variables = environment(home, TURNLENS_URL=stack.url, TURNLENS_TOKEN=token)
        subprocess.run([sys.executable, "-c", program], env=variables, check=True)
        (run,) = stack.api.get("runs").json()["items"]
        steps = stack.api.get(f"runs/{run['id']}/steps").json()["items"]
    assert (run["name"], run["status"], run["episodes"]) == ("my run", "finished", 8)
    assert [step["metrics"]["reward"] for step in steps] == pytest.approx([1.15, 1.15])
