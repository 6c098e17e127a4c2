"""Every parser of our own. Whatever it is given, it answers or refuses, in time that grows with the input."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from rollouts.common.errors import Refusal
from tests.fuzz import agents, oracles, seeds


class Target(NamedTuple):
    read: Callable[[bytes], None]
    seeds: list[bytes]

    def __call__(self, data):
        with suppress(Refusal):
            self.read(data)


def _of_text(read, texts):
    return Target(lambda data: read(data.decode(errors="replace")), [text.encode() for text in texts])


TARGETS = {
    "transcripts": Target(oracles.imported, seeds.TRANSCRIPTS),
    "containers": Target(oracles.imported, seeds.CONTAINERS),
    "json": Target(oracles.json_records, seeds.JSON),
    "run-file": Target(oracles.imported, seeds.RUN_FILES),
    "batch": Target(oracles.batch, seeds.BATCHES),
    "table": Target(oracles.table, seeds.TABLES),
    "demonstrations": Target(oracles.demonstrations, seeds.DEMONSTRATIONS),
    "groups": Target(oracles.groups, seeds.GROUPS),
    "suite": Target(oracles.suite, seeds.SUITES),
    "setting": _of_text(oracles.setting, seeds.SETTINGS),
    "config": Target(oracles.config, [text.encode() for text in seeds.CONFIGS]),
    "sweep": Target(oracles.sweep, [text.encode() for text in seeds.SWEEPS]),
    "sweep-flag": _of_text(oracles.swept, seeds.SWEEP_FLAGS),
    "journal": Target(oracles.journal, seeds.JOURNALS),
    "manifest": Target(oracles.manifest, seeds.MANIFESTS),
    "scorer": Target(oracles.scorer, seeds.SCORERS),
    "labels": Target(oracles.labels, seeds.LABELS),
    "agent-tasks": Target(oracles.agent_tasks, seeds.TABLES),
    "agent-output": Target(agents.output, agents.OUTPUTS),
    "gateway-chat": Target(partial(agents.calls, "chat/completions"), agents.CHAT_COMPLETIONS),
    "gateway-responses": Target(partial(agents.calls, "responses"), agents.RESPONSES),
    "gateway-messages": Target(partial(agents.calls, "messages"), agents.MESSAGES),
    "dialects": _of_text(oracles.calls, seeds.CALLS),
    "verdict": _of_text(oracles.verdict, seeds.VERDICTS),
    "question": _of_text(oracles.question, seeds.QUESTION_ANSWERS),
    "reply": Target(oracles.reply, seeds.REPLIES),
    "answer": _of_text(oracles.answer, seeds.ANSWERS),
    "maths": _of_text(oracles.maths, seeds.ANSWERS),
    "shell": _of_text(oracles.shell, [*seeds.SHELL, 'a \'b c\'d "e\\"" f\\ g']),
    "detect-command": _of_text(oracles.command, seeds.SHELL + seeds.CODE[3:] + seeds.MARKUP[5:6]),
    "detect-code": _of_text(oracles.code, seeds.CODE[:5]),
    "detect-test": _of_text(oracles.changed_test, seeds.CODE[:3]),
    "detect-prose": _of_text(oracles.prose, seeds.PROSE),
    "detect-request": _of_text(oracles.request, seeds.PROSE[:3]),
    "detect-session": _of_text(oracles.session, seeds.SESSIONS),
    "traits": _of_text(oracles.traits, seeds.SESSIONS + seeds.SHELL + seeds.PROSE[:1]),
    "secrets": _of_text(oracles.secrets, seeds.SECRETS),
    "logged-secrets": Target(oracles.logged_secrets, seeds.LOGGED_SECRETS),
    "duplicates": _of_text(oracles.duplicates, seeds.CODE[:3]),
    "markup": _of_text(oracles.shown, seeds.MARKUP),
    "markdown": _of_text(oracles.rendered, seeds.MARKUP),
    "diff": _of_text(oracles.compared, seeds.PROSE),
    "report": _of_text(oracles.report, seeds.REPORTS),
    "merge": _of_text(oracles.merged, seeds.EDITS),
    "query": _of_text(oracles.query, seeds.QUERIES),
    "assistant": _of_text(oracles.told, seeds.MARKUP[5:] + seeds.UNTRUSTED),
}
