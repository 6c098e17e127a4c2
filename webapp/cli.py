"""The `turnlens` command. Each subcommand imports what it needs only when it runs."""

import argparse
import contextlib
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import turnlens
from rollouts.common.errors import Refusal
from rollouts.common.startup import paused_gc
from turnlens.mcp import add_arguments as add_mcp_arguments
from webapp.common.configuration import QUEUES
from webapp.stack import eprint

AddCommand = Callable[..., argparse.ArgumentParser]


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `Refusal` for bad arguments."""

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}; see `{self.prog} --help`")


def build_parser() -> Parser:
    parser = Parser(
        prog="turnlens",
        description="Train tool-using agents, and see what the rewards teach.",
        epilog="With --json, stdout holds only JSON Lines. Bad input is refused with exit status 2. "
        "Commands that use the database start the embedded Postgres if need be. "
        "`turnlens help` has the reference.",
    )
    parser.add_argument("--version", action="version", version=f"turnlens {turnlens.__version__}")
    parser.set_defaults(parser=parser)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for add in (_add_basics, _add_training, _add_checks, _add_transfers, _add_servers, _add_operations):
        add(partial(_add_command, commands))
    return parser


def _add_command(
    commands: Any, name: str, handler: str, summary: str, notes: str = "", database: str = ""
) -> argparse.ArgumentParser:
    """Add a command whose `handler` is `.module:function` in webapp.commands.

    With `database`, which `open_database` takes, the module is imported once that is open, so may use models.
    """
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, epilog=notes
    )
    parser.set_defaults(handler=handler, database=database)
    return parser


def _add_basics(command: AddCommand) -> None:
    up = command("up", ".services:up", "start Postgres, the workers and the web server, on 127.0.0.1")
    up.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: 8000)")

    summary = "print the local admin's sign-in link, or anyone's password reset"
    notes = "The admin's link works in any number of browsers, until it expires or admin sets a password."
    link = command("link", ".admin:link", summary, notes, database="current")
    link.add_argument("user", nargs="?", metavar="USER", help="the user whose password the link sets, once")

    token = command("token", ".admin:token", "print a new API token of the local admin", database="current")
    token.add_argument("--name", default="turnlens token", help="the token's name on the account page")
    token.add_argument("--read-only", action="store_true", help="it can change nothing")
    token.add_argument("--project", help="the name or id of the only project that it reaches (default: all)")
    token.add_argument("--days", type=int, metavar="N", help="the days until it expires (default: never)")

    summary = "print the reference: commands, config, plug-ins, variables, routes and limits"
    command("help", ".help:show", summary).add_argument("topic", nargs="*", metavar="TOPIC")
    _add_json(command("list", ".help:list_names", "list presets, models and plug-ins of every kind"), "name")


def _add_training(command: AddCommand) -> None:
    notes = (
        "With TURNLENS_URL and TURNLENS_TOKEN, the run is live on that server, and waits while it is paused "
        "there. A training that fails, is cancelled or pauses by itself has exit status 1. A sweep's runs "
        "train one after another, in folders within --output, and --name names their experiment."
    )
    train = command("train", ".train:train", "train in the foreground, with no database", notes)
    trial = command("try", ".train:try_out", "play and score a few episodes, and train nothing")
    for parser in (train, trial):
        parser.add_argument("source", metavar="PRESET|FILE.toml")
        _add_set(parser)
        parser.add_argument("--resume", type=Path, metavar="CHECKPOINT", help="begin from this folder")
    several = "train with each of these values; --set seeds=N repeats each run"
    train.add_argument("--sweep", action="append", default=[], metavar="a.b=v,w", help=several)
    train.add_argument("--dry-run", action="store_true", help="only check the runs, and estimate their time")
    output = "the folder for checkpoints and episodes; an unfinished training in it goes on"
    train.add_argument("--output", type=Path, help=output)
    train.add_argument("--name", default="", help="the run's name on a server (default: the folder's)")
    train.add_argument("--experiment", default="", help="its experiment there (default: Command line)")
    train.add_argument("--project", default="", help="its project's name or id (default: your first)")
    _add_json(train, "event")
    trial.add_argument("--tasks", type=int, default=2, metavar="N", help="tasks to play (default: 2)")
    trial.add_argument("--episodes", type=int, default=2, metavar="N", help="episodes per task (default: 2)")
    _add_json(trial, "task's group")

    parser = command(
        "eval", ".evaluate:evaluate", "evaluate a checkpoint, model or endpoint, with no database"
    )
    parser.add_argument("source", metavar="PRESET|FILE.toml|CHECKPOINT")
    parser.add_argument("--checkpoint", type=Path, help="a checkpoint to evaluate on that preset or file")
    _add_set(parser)
    parser.add_argument("--output", type=Path, help="a new folder for the episodes")
    _add_json(parser, "condition")

    summary = "serve an environment of the verifiers library, to train or evaluate on"
    notes = (
        "Training needs held-out tasks: [eval.env] changes the settings for them, and [eval.select] chooses "
        "them. An endless taskset gives its first 1,000 tasks, or select.limit. Any host but loopback needs "
        "a key, and the trainer then needs TURNLENS_POLICY_HOST."
    )
    serve = command("serve-verifiers", ".verifiers:serve", summary, notes)
    source = "an installed taskset, or a file for vf-eval, whose [env], [select] and [eval] are read"
    serve.add_argument("source", metavar="TASKSET|FILE.toml", help=source)
    _add_set(serve, "env.a=v")
    _add_address(serve, 8100)
    serve.add_argument("--key-from", metavar="VARIABLE", help="the environment variable that holds a key")


def _add_checks(command: AddCommand) -> None:
    scan = command(
        "scan", ".scan:scan_file", "run the detectors over a file of transcripts, with no database"
    )
    scan.add_argument("file", type=Path, metavar="FILE")
    scan.add_argument("--scorer", type=Path, metavar="FILE", help="also use this file of `turnlens learn`")
    _add_json(scan, "episode, in order")

    summary = "find what a run's advantages teach, with no database"
    notes = "The files are taken as one run. A suspect is paid by the reward and does nothing for success."
    discover = command("discover", ".discover:discover", summary, notes)
    discover.add_argument("files", nargs="+", metavar="FILE", help="a file, folder or archive")
    _add_json(discover, "favoured trait, suspects first")

    summary = "train a scorer on labelled transcripts, with no database"
    notes = "An export's reviews count as labels. A table overrules them, and they overrule a monitor."
    learn = command("learn", ".learn:learn_scorer", summary, notes)
    learn.add_argument("files", nargs="+", type=Path, metavar="FILE")
    table = "a table with the columns id, label (hack or clean) and, if you like, task"
    learn.add_argument("--labels", type=Path, metavar="FILE", help=table)
    learn.add_argument("--monitor", default="", metavar="NAME", help="a score that means a hack from 0.5 up")
    learn.add_argument("--output", type=Path, required=True, metavar="FILE", help="the scorer, as JSON")
    _add_json(learn, "scorer")

    summary = "play cheats through a config's rewards, with no database or policy, and say which of them pay"
    notes = (
        "Exit status 1 if a cheat is exploitable. The environment's real tools are called, as in training."
    )
    probe = command("probe", ".probe:probe", summary, notes)
    probe.add_argument("source", metavar="PRESET|FILE.toml")
    _add_set(probe)
    probe.add_argument("--tasks", type=int, metavar="N", help="tasks to play (default: 8, or fewer if slow)")
    probe.add_argument("--endpoint", metavar="NAME", help="a model of the file's [endpoints] searches too")
    probe.add_argument("--tries", type=int, metavar="N", help="episodes for that search (default: 8)")
    probe.add_argument("--suite", type=Path, metavar="FILE", help="add the winners to this regression suite")
    _add_json(probe, "probe")

    summary = "check whether a hack of a regression suite still wins"
    notes = (
        "Exit status 0: no hack wins. 1: a hack wins, or a probe's cheat fails its task and ties with a "
        "success. 2: nothing is proven, since a hack could not be replayed, none is of this environment, or "
        "the file is broken."
    )
    check = command("check-rewards", ".check_rewards:check_rewards", summary, notes)
    check.add_argument("suite", type=Path, metavar="SUITE", help="a file from a run's Replay tab")
    check.add_argument("source", nargs="?", metavar="PRESET|FILE.toml", help="default: the stored scores")
    _add_set(check)
    check.add_argument("--weight", action="append", default=[], metavar="NAME=W", help="reweight a score")
    check.add_argument("--strict", action="store_true", help="a tie with an honest episode fails too")
    _add_json(check, "hack")


def _add_transfers(command: AddCommand) -> None:
    notes = "Run --follow on the server's machine. It opens no archives."
    into = command("import", ".imports:import_files", "import transcripts or an exported run", notes)
    into.add_argument("files", nargs="+", metavar="FILE", help="a file, folder or archive")
    how = into.add_mutually_exclusive_group()
    how.add_argument("--dry-run", action="store_true", help="only count; needs no database")
    how.add_argument("--follow", action="store_true", help="go on importing what a trainer adds")
    _add_json(into, "file")
    into.add_argument("--project", help="a project's name or id (default: the local project)")
    into.add_argument("--experiment", default="", help="default: Imports, or an exported run's own")

    out = command("export", ".transfers:export", "write a whole run to one gzipped file", database="current")
    out.add_argument("run", metavar="RUN_ID")
    out.add_argument("file", metavar="FILE", help="the file to write, or - for stdout")
    out.add_argument("--no-tokens", action="store_true", help="leave out token ids and logprobs")

    sync = command("sync", "turnlens.sync:sync", "send what clients kept on disk while the server was down")
    sync.add_argument("--url", help="the server to send to (default: where each client was sending)")


def _add_servers(command: AddCommand) -> None:
    vllm = _add_server_kind(command, "vllm", "vllm", "vLLM servers, for sampling")
    vllm.add_argument("urls", nargs="+", metavar="URL", help="the address of each replica")

    notes = (
        "`check` sends a question, then a tool with a temperature and a small limit, then the tool's result."
    )
    endpoint = _add_server_kind(
        command, "endpoint", "endpoint", "model endpoints, to judge or evaluate", notes
    )
    add = endpoint.add_argument
    add("url", metavar="URL")
    add("--model", required=True, help="the model, as that server names it")
    add("--api", choices=["openai", "anthropic"], help="default: openai")
    for flag in ("--input-price", "--output-price"):
        add(flag, type=float, required=True, metavar="DOLLARS", help="the price of a million tokens")
    add("--concurrency", type=int, metavar="N", help="requests at once (default: 8)")
    add("--requests-per-minute", type=int, metavar="N", help="default: no limit")
    add("--timeout-seconds", type=float, metavar="N", help="the time for one request (default: 600)")
    add("--retries", type=int, metavar="N", help="further tries of a failed request (default: 8)")
    add(
        "--reasoning-tokens",
        type=int,
        metavar="N",
        help="the most room to reason in a reply (default: 32768)",
    )
    add("--options", type=_json, metavar="JSON", help='added to each request: {"reasoning_effort": "low"}')

    what = "HTTP servers of environments, such as AgentGym's"
    _add_server_kind(command, "env-server", "environment", what).add_argument("url", metavar="URL")

    what = "MCP servers for the mcp environment, or serve Turnlens itself to an assistant"
    mcp = _add_server_kind(command, "mcp", "mcp", what)
    mcp.add_argument("where", nargs="+", metavar="URL|COMMAND", help="put -- before a command that has flags")

    notes = "The command runs on the gpu worker, as its user, so its program and folder must be there too."
    agent = _add_server_kind(command, "agent", "agent", "your own agents, for the agent environment", notes)
    agent.add_argument("command", nargs="+", metavar="COMMAND", help="put -- before one that has flags")
    agent.add_argument(
        "--folder", type=Path, default=".", help="the folder that it runs in (default: this one)"
    )
    for parser in (mcp, agent):
        variable = "an environment variable whose value is stored for the command"
        parser.add_argument("--variable", action="append", default=[], metavar="NAME", help=variable)


def _add_operations(command: AddCommand) -> None:
    _add_address(command("web", ".services:web", "run the web server alone"), 8000)
    worker = command("worker", ".services:worker", "run one worker, which does one job at a time")
    worker.add_argument("queue", choices=QUEUES)
    for parser in (
        worker,
        command("scheduler", ".services:scheduler", "run discovery, alarms, webhooks and retention"),
    ):
        touch = "touch it at each heartbeat: the process is healthy while the file is under 30 s old"
        parser.add_argument("--touch", type=Path, metavar="FILE", help=touch)

    summary = "set up the database, or back it up and upgrade it"
    migrate = command("migrate", ".admin:migrate", summary, "Stop everything first.", database="unchecked")
    migrate.add_argument("--no-backup", action="store_true", help="skip the backup, if you have your own")
    migrate.add_argument("--adopt", action="store_true", help="take on a new secret key or storage")

    notes = "Exit status 1 if a check failed, and 0 for warnings. GPU, sandbox and disk are this machine's."
    doctor = command("doctor", ".doctor:doctor", "check what Turnlens needs, and say how to mend it", notes)
    _add_json(doctor, "check")

    summary = "copy the database and checkpoints, while running"
    notes = (
        "This needs the pg_dump of the server's major version, and fetches conda-forge's if there is none. "
        "A checkpoint that checkpoints.keep deletes meanwhile is left out."
    )
    backup = command("backup", ".admin:backup", summary, notes, database="unchecked")
    backup.add_argument("folder", type=Path, metavar="FOLDER", help="a new folder")
    backup.add_argument("--no-checkpoints", action="store_true", help="leave out all that is in storage")
    restore = command("restore", ".services:restore", "put a backup back, while stopped")
    restore.add_argument("folder", type=Path, metavar="FOLDER")
    restore.add_argument(
        "--replace", action="store_true", help="back up and replace a database that has data"
    )

    summary = "delete most episodes of old runs, and none that is annotated"
    thin = command("thin", ".admin:thin", summary, database="current")
    thin.add_argument(
        "--after-days", type=partial(_up_to, 100_000), metavar="N", help="days since a run ended"
    )
    thin.add_argument(
        "--keep", type=partial(_up_to, 1), metavar="SHARE", help="groups to keep (default: 0.1)"
    )
    thin.add_argument("--dry-run", action="store_true", help="only count")
    _add_json(thin, "run")

    django = command("django", ".admin:django", "run a Django management command", database="unchecked")
    django.add_argument("arguments", nargs=argparse.REMAINDER)


def _add_server_kind(
    command: AddCommand, name: str, kind: str, what: str, notes: str = ""
) -> argparse.ArgumentParser:
    """Add the command for a kind of server with its actions, and return `add` for that kind's arguments."""
    parser = command(name, "", f"register {what}", notes)
    parser.set_defaults(kind=kind)
    action = partial(_add_command, parser.add_subparsers(metavar="ACTION", required=True), database="current")
    add = action("add", f".servers:add_{kind}", "register one, or replace the one of that name")
    add.add_argument("name")
    if kind != "agent":
        key = "the environment variable that holds its API key"
        add.add_argument("--key-from", metavar="VARIABLE", help=key)
    if kind not in ("vllm", "agent"):  # these can be checked only against a run's policy
        action("check", ".servers:check", "try a server, and print what it answers").add_argument("name")
    action("remove", ".servers:remove", "forget one").add_argument("name")
    action("list", ".servers:show", "list those that are registered")
    if kind == "mcp":
        summary = "offer a Turnlens server to a coding assistant, as MCP tools on stdin and stdout"
        notes = "It needs TURNLENS_TOKEN, and no database. It only reads, unless started with --allow-writes."
        add_mcp_arguments(action("serve", "turnlens.mcp:serve", summary, notes, database=""))
    return add


def _add_set(parser: argparse.ArgumentParser, example: str = "a.b=v") -> None:
    parser.add_argument("--set", action="append", default=[], metavar=example, help="change a setting")


def _add_json(parser: argparse.ArgumentParser, item: str) -> None:
    parser.add_argument("--json", action="store_true", help=f"write a line of JSON for each {item}")


def _add_address(parser: argparse.ArgumentParser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=_port, default=port, help=f"0 takes a free one (default: {port})")


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not JSON ({error})") from None


def _up_to(most: int, text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= most:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {most:,}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        arguments = build_parser().parse_args(argv)
        module, function = arguments.handler.split(":")
        with contextlib.ExitStack() as stack:
            with paused_gc():
                if arguments.database:
                    from webapp.stack.database import open_database

                    stack.enter_context(open_database(arguments.database))
                handler = getattr(importlib.import_module(module, "webapp.commands"), function)
            return handler(arguments) or 0
    except Refusal as refusal:
        eprint(f"turnlens: {refusal}")
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. This keeps Python from complaining as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
