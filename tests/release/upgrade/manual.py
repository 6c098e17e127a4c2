"""Runs the old manual's commands, configs and programs with today's release.

Each is taken from the old pages. Models, sizes and addresses are replaced by tiny and local ones.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from uuid import uuid4

from markdown_it import MarkdownIt

from benchmarks.common.deployment import free_port
from tests.release.installs import TODAY
from tests.release.old_manual import EXAMPLES
from tests.release.upgrade.old import ROOT, build_wheel
from tests.support import mcp_server
from tests.support.records import as_flags
from tests.support.stack import environment, scratch_home

NOT_RUN = {
    "make run|python3 -m |pip install|apt install": "installs",
    "turnlens up|turnlens restore": "has been run already",
    "cd docker|cp env.example|docker compose|export |turnlens worker": "needs a deployment; see `make drill`",
    "VLLM_ALLOW": "needs vLLM; see `make test-vllm`",
    "vf/bin/|turnlens eval verifiers": "needs verifiers; see `make test-verifiers`",
}
_COMMAND = re.compile(f"turnlens |torchrun |TOKEN=|curl |{'|'.join(NOT_RUN)}")
_SMALL = {"model.name": "tiny", "steps": 1, "eval.tasks": 1, "sampling.max_new_tokens": 12}
_SMALL |= {"sampling.tasks_per_step": 2, "sampling.group_size": 2}
_FEW = {"model.name": "tiny", "sampling.max_new_tokens": 8, "evaluation.tasks": 2, "evaluation.samples": 2}
_FEW |= {"evaluation.demonstrations": "solved.jsonl"}  # the tiny model solves no task itself
_BEFORE_WATCH = """
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

config = GRPOConfig(
    "trl", max_steps=1, num_generations=4, max_completion_length=4, report_to="none", use_cpu=True, bf16=False
)
rows = Dataset.from_list([{"prompt": [{"role": "user", "content": name}]} for name in "AB"])
trainer = GRPOTrainer("models/tiny", lambda completions, **_: list(range(len(completions))), config, rows)
"""


def blocks_of(page):
    tokens = MarkdownIt().parse(page.read_text())
    return [(one.info, one.content) for one in tokens if one.type in ("fence", "code_block")]


def commands_of(page):
    text = "".join(content for language, content in blocks_of(page) if language in ("", "sh"))
    lines = (
        re.sub(r"\s+", " ", line.partition(" #")[0]).strip() for line in text.replace("\\\n", "").split("\n")
    )
    return [line for line in lines if _COMMAND.match(line)]


class Reader:
    """Follows the manual on an upgraded site."""

    def __init__(self, source, site, provider, game_url):
        self._pages, self._site, self._home = sorted(source.glob("docs/*.md")), site, site.home
        self._provider, self._game_url = provider, game_url
        keys = dict.fromkeys(("ANTHROPIC_API_KEY", "VLLM_API_KEY", "NOTES_KEY", "WIKI_KEY"), provider.key)
        self._variables = keys | {"PATH": f"{TODAY.programs}:{os.environ['PATH']}"}

    def steps(self):
        """Yield each thing's name, and a function that runs it or else the reason why none does."""
        programs = {
            text for page in self._pages for kind, text in blocks_of(page) if kind in ("python", "toml")
        }
        assert programs == set(EXAMPLES.values()), programs ^ set(EXAMPLES.values())
        self._write_files()
        for page in self._pages:
            commands = commands_of(page)
            # The token is a variable of the shell.
            for command in ["; ".join(commands)] if page.stem == "api" else commands:
                reason = next((why for start, why in NOT_RUN.items() if re.match(start, command)), "")
                yield command, reason or (lambda command=command, page=page: self._shell(command, page.stem))
        for example in ("datasets 1", "environments 1", "judges 3", "recipes 1"):
            yield f"the config {example}", lambda one=example: self._shell(f"turnlens try '{one}.toml'")
        yield "the config evaluation 1", lambda: self._shell("turnlens eval 'evaluation 1.toml'")
        yield "a batch, posted by hand", self._post_a_batch
        yield "a package of plug-ins", self._install_a_package
        yield "the TRL hook, and peft on an old checkpoint", self._use_other_libraries
        yield "the logging loop and the other plug-ins", self._run_the_tests_of_examples

    def _write_files(self):
        demo, questions = 'preset = "demo"\n', [f"Where was person {number} born?" for number in range(20)]
        configs = {
            "hacking": demo + EXAMPLES["hacking 1"],
            "judges": EXAMPLES["judges 1"] + EXAMPLES["judges 2"] + EXAMPLES["hacking 1"],
            "scaling": EXAMPLES["training 1"] + EXAMPLES["training 2"],
            "guess": EXAMPLES["plugins 2"],
            "datasets 1": 'preset = "search"\n' + EXAMPLES["datasets 1"],
            "judges 3": demo + EXAMPLES["judges 3"],
            **{name: EXAMPLES[name] for name in ("environments 1", "evaluation 1", "recipes 1")},
        }
        asked = [{"question": one, "answer": "Lima"} for one in questions]
        passages = [{"text": f"Person {number} was born in Lima."} for number in range(20)]
        answer = {"role": "assistant", "content": "<answer>Lima</answer>"}
        solved = [{"messages": [{"role": "user", "content": one}, answer]} for one in questions]
        rows = {"questions": asked, "train": asked, "passages": passages, "solved": solved}
        files = {f"{name}.toml": self._made_local(text) for name, text in configs.items()}
        files |= {f"{name}.jsonl": "\n".join(map(json.dumps, one)) for name, one in rows.items()}
        files["quiz.csv"] = "Frage,gold\n" + "".join(f'{one},"{{""text"": ""Lima""}}"\n' for one in questions)
        files["textcraft_train.json"] = json.dumps([{"item_id": f"textcraft_{one}"} for one in range(20)])
        for name, text in files.items():
            (self._home / name).write_text(text)
        shutil.copy(self._home / "suite.jsonl", self._home / "reward-suite.jsonl")

    def _made_local(self, text):
        replacements = {
            "http://127.0.0.1:8000": self._site.url,
            "http://127.0.0.1:36001|http://127.0.0.1:8100": self._game_url,
            "https://api.anthropic.com|https://wiki.example.com|http://127.0.0.1:8001": self._provider.url,
            "model.name=(MODEL|STRONG)": "model.name=tiny",
            "MODEL": self._provider.model,
            "HuggingFaceTB/SmolLM2-360M-Instruct": "tiny-judge",
            '"seed": 1': f'"seed": 1, {json.dumps(_SMALL)[1:-1]}',
            "/srv/notes.py": mcp_server.__file__,
            "/backups/monday": "tuesday",
            r"turnlens-runs/\w+-…/step-\d+": "output/step-000002",
            "turnlens-runs/math-…": "math",
            "--tasks 400": "--tasks 8",
            "--nnodes 2 --nproc-per-node 8": "--nnodes 1 --nproc-per-node 2 --local-addr 127.0.0.1",
            "HOST:29500": f"127.0.0.1:{free_port()}",
            r"FILE\.\.\. .*": "output/groups.jsonl --json --experiment manual",
            r"RUN_ID FILE .*": f"{self._site.run_named('paused')['id']} again.jsonl.gz --no-tokens",
            "^TOKEN=(.*) curl ": r"TOKEN=\1 curl --fail-with-body --noproxy '*' ",
        }
        for pattern, replacement in replacements.items():
            text = re.sub(pattern, replacement, text)
        assert set(re.findall(r"://([^:/\s]+)", text)) <= {"127.0.0.1"}, text
        return text

    def _shell(self, command, page=""):
        command = self._made_local(command).replace("run.toml", f"{page}.toml")
        if found := re.search(r"turnlens (train|try|eval) ", command):
            resumed = {"steps": 3, "model.lora_rank": 2} if "--resume" in command else {}
            command = f"{command} {shlex.join(as_flags(_FEW if found[1] == 'eval' else _SMALL | resumed))}"
        options = {"cwd": self._home, "env": environment(self._home, **self._variables)}
        done = subprocess.run(["bash", "-ec", command], capture_output=True, text=True, **options)
        # That a hack still wins is an answer too.
        statuses = (0, 1) if "check-rewards" in command else (0,)
        assert done.returncode in statuses, f"{command}: {done.stdout[-500:]} {done.stderr[-2000:]}"
        assert "Traceback" not in done.stderr, done.stderr[-2000:]

    def _post_a_batch(self):
        page = next(page for page in self._pages if page.stem == "api")
        (text,) = (text for _, text in blocks_of(page) if '"sender"' in text)
        body, run = json.loads(re.sub("…", lambda _: str(uuid4()), text)), uuid4()
        self._site.post(f"runs/{run}/batches", body)
        found = self._site.get(f"runs/{run}")
        assert (found["status"], found["step"]) == ("finished", 1), found

    def _install_a_package(self):
        with scratch_home() as folder:
            (folder / "guess.py").write_text(re.sub(r"@register.*\n", "", EXAMPLES["plugins 1"]))
            build = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
            project = f'{build}[project]\nname = "guess"\nversion = "1"\n{EXAMPLES["plugins 3"]}'
            (folder / "pyproject.toml").write_text(project)
            TODAY.run("pip", "install", "--no-deps", "--target", "packages", build_wheel(folder), home=folder)
            listed = TODAY.turnlens("list", "--json", home=folder, PYTHONPATH=str(folder / "packages"))
        assert {"guess", "solved"} <= {json.loads(line)["name"] for line in listed.splitlines()}

    def _use_other_libraries(self):
        before = {one["id"] for one in self._site.items("runs")}
        program = f"{_BEFORE_WATCH}{EXAMPLES['importing 1']}trainer.train()\n"
        program += self._made_local(EXAMPLES["long-runs 1"])
        TODAY.run("python", "-c", program, home=self._home, **self._site.variables)
        (run,) = (one for one in self._site.items("runs") if one["id"] not in before)
        assert (run["name"], run["status"], run["episodes"]) == ("my run", "finished", 8), run

    def _run_the_tests_of_examples(self):
        done = subprocess.run(
            [TODAY.programs / "pytest", "tests/release/test_examples.py"],
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-2000:]
