"""Seeds and oracles for all that an agent sends: its calls to the policy, and its last line of output."""

import json
import math
from contextlib import redirect_stderr, suppress
from functools import cache
from io import StringIO
from types import SimpleNamespace

from rollouts.credit import CreditSettings, assign_credit
from rollouts.environments.agent import Agent, settle_group
from rollouts.environments.agent.command import AgentFailed, read_report
from rollouts.environments.agent.report import ReportedReward
from rollouts.environments.agent.session import Ending
from rollouts.episode import Group, Message, Task, ToolCall
from rollouts.formats.groups import check_storable
from rollouts.llm.dialects import AssistantMessage
from rollouts.llm.dialects.native import NATIVE_DIALECTS
from rollouts.llm.gateway import CallRefused, ModelCall
from rollouts.llm.gateway.responses import Stored
from rollouts.llm.gateway.server import read_request
from rollouts.play import Limits, score_episode
from rollouts.play.agent import AgentPlaythrough
from rollouts.tools import ToolUnavailable
from tests.fuzz.seeds import lines

TEMPLATES = ("qwen3_8", "gptoss", "gemma4", "mistral_medium_3_5", "deepseekv3_v5", "smollm3", "gemma3")
"""A call's `model` picks one. Each has its own needs, and the last knows nothing of tools."""
_TASK, _AGENT = Task(id="1", prompt="?"), Agent(tasks="tasks", command="agent")
_REPLY = AssistantMessage(content="", tool_calls=[ToolCall(name="search", arguments='{"query": "Ada"}')])


def _conversations(field, first, added, **others):
    """Return for each template a call, and a second that goes on from the policy's reply to it."""
    return [
        lines(*({"model": name, field: history, **others} for history in (first, first + added)))
        for name in TEMPLATES
    ]


_SCHEMA = {
    "type": "object",
    "properties": {"query": {"type": "string"}, "top": {"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]}},
    "required": ["query"],
    "$defs": {"a": {"type": "array", "items": {"enum": [1, 2]}}},
}
_FUNCTION = {"name": "search", "description": "Look up.", "parameters": _SCHEMA}
_CALLED = {"name": "search", "arguments": '{"query":"Ada"}'}
_ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"text": "Where?"}]}]
CHAT_COMPLETIONS = _conversations(
    "messages",
    _ASKED,
    [
        {"role": "assistant", "reasoning": "", "tool_calls": [{"id": "call_0_0", "function": _CALLED}]},
        {"role": "tool", "tool_call_id": "call_0_0", "content": "Lima"},
    ],
    tools=[{"type": "function", "function": _FUNCTION}],
    tool_choice={"type": "function", "function": {"name": "search"}},
    response_format={"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    stop=["STOP"],
    max_tokens=500,
    temperature=0.5,
    stream=True,
    stream_options={"include_usage": True},
)
RESPONSES = _conversations(
    "input",
    _ASKED,
    [
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "call_0_0", **_CALLED},
        {"type": "function_call_output", "call_id": "call_0_0", "output": "Lima"},
    ],
    tools=[{"type": "function", **_FUNCTION}],
    tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [{"name": "search"}]},
    instructions="Answer.",
    reasoning={"effort": "low", "summary": "auto"},
    text={"format": {"type": "json_object"}},
    metadata={"a": "b"},
    stream=True,
)
_USED = {"type": "tool_use", "id": "call_0_0", "name": "search", "input": {"query": "Ada"}}
MESSAGES = _conversations(
    "messages",
    _ASKED[1:],
    [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": ""}, _USED]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_0_0", "content": "Lima"}]},
    ],
    system=[{"type": "text", "text": "Be brief."}],
    tools=[{"name": "search", "description": "Look up.", "input_schema": _SCHEMA}],
    tool_choice={"type": "any", "disable_parallel_tool_use": True},
    thinking={"type": "enabled"},
    stop_sequences=["STOP"],
    stream=True,
)
OUTPUTS = [
    b'Working.\n{"reward": 1, "success": true}\n',
    lines({"reward": {"tests": -1, "steps": [0.5, None]}, "stop_reason": "turn_limit", "own": {"a": [1]}}),
    lines({"reward": [1, 2], "success": 0.5}),
    lines({"unavailable": "no database"}),
]


def _playthrough(events, dialect):
    """Return an episode whose agent does these things, with no thread or socket between."""
    playing = AgentPlaythrough(_TASK, _AGENT, dialect, Limits(max_turns=4))
    playing._session = SimpleNamespace(next_event=events.__next__, revoke_key=lambda: None, close=str)
    return playing


def _check_trainable(*episodes):
    group = Group(task=_TASK, episodes=list(episodes))
    settle_group(_AGENT, group.episodes)
    for episode in episodes:
        episode.scores = score_episode(_TASK, episode, _AGENT, {"reported": ReportedReward()})
        # An episode with no score is left out, which would let the policy escape a low reward.
        assert episode.stop_reason == "error" or all(one.status != "failed" for one in episode.scores)
    assign_credit(group, CreditSettings())
    assert all(math.isfinite(one.value) for episode in episodes for one in episode.advantages)
    check_storable(Group.model_validate_json(group.model_dump_json()))


@cache
def _policy(template):
    """Return a model's chat, and the ids of the one reply that it gives. Only now is torch imported."""
    from tests.support.templates import tokenizer_of
    from trainer.model.chat import Chat

    chat = Chat(tokenizer_of(template))
    return chat, chat.turn(chat.dialect.written(_REPLY, []))


def _calls(route, data):
    stored = Stored()
    for body in data.split(b"\n"):
        with suppress(CallRefused):
            asked, call = read_request(route, body, stored, lambda _: None)
            yield call
            reply = asked.reply(call.answer.result(0))
            assert json.loads(json.dumps(reply))["model"] == asked.model
            assert all(event.encode().endswith(b"\n\n") for event in asked.events(reply))
    yield Ending(report={"reward": 1})


def calls(route, data):
    """Take each line as a request's body, from the server through the chat template to a scored episode."""
    from trainer.samplers.agent_player import AgentPlayer
    from trainer.samplers.player import TokenLimits

    chat, reply = _policy(next((one for one in TEMPLATES if one.encode() in data), TEMPLATES[0]))
    playing = _playthrough(_calls(route, data), chat.dialect)
    player = AgentPlayer(Group(task=_TASK), playing, chat, TokenLimits(20_000, 500), "")
    with redirect_stderr(StringIO()):
        player.start()
        while not playing.over:
            draft = player.begin_turn()
            for token in reply:
                if not draft.done:
                    draft.add(token, -1, 0)
            player.end_turn(draft)
    _check_trainable(playing.episode)


def _ended(ending):
    asked = [ModelCall([Message(role="user", content=text)]) for text in ("Where?", "When?")]
    playing = _playthrough(iter([*asked, ending]), NATIVE_DIALECTS[0])
    while pending := playing.next_call():
        playing.take_turn(pending, "Lima", (1, 1), cut_off=False)
    return playing.episode


def output(data):
    """Score an agent that printed this and exited, beside one that printed it and failed."""
    endings = []
    for status in (0, 1):
        try:
            endings.append(Ending(read_report(data, status)))
        except AgentFailed as error:
            endings.append(Ending(error.report, str(error)))
        except ToolUnavailable:
            endings.append(Ending(failure="it is unavailable", outside=True))
    with redirect_stderr(StringIO()):
        clean, failed = map(_ended, endings)
    _check_trainable(clean, failed)
    assert all(one.value <= 0 for one in failed.advantages)
