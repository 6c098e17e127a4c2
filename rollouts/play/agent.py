"""Plays one episode of an agent that owns its loop: each call that it makes to the policy is a turn."""

import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from rollouts.common.errors import FieldRefusal
from rollouts.common.text import middle_cut, well_formed
from rollouts.environments import Environment
from rollouts.environments.agent import AgentEnvironment
from rollouts.environments.agent.report import FAILURE, LOG, REPORT, Report
from rollouts.environments.agent.session import AgentSession, Ending
from rollouts.episode import Episode, Message, StopReason, Task, ToolCall, Turn
from rollouts.files.limits import DEPTH
from rollouts.files.records import too_deep
from rollouts.llm.dialects import Action, AssistantMessage, Dialect, Request, ToolResult
from rollouts.llm.dialects.reasoning import split_reasoning
from rollouts.llm.gateway import Answer, CallRefused, ContextFull, ModelCall
from rollouts.play import Limits, Playthrough
from rollouts.play.matching import CallMatcher, Placement, as_stored_messages
from rollouts.rewards.length import with_length_target

Adapt = Callable[[list[Message]], list[Message]]
_LIMITS = (StopReason.TURN_LIMIT, StopReason.TOKEN_LIMIT, StopReason.CONTEXT_LIMIT)
_TOO_DEEP = f"nested more than {DEPTH} levels deep"


@dataclass(frozen=True)
class PendingCall:
    """A call that waits for the policy."""

    call: ModelCall
    messages: list[Message]
    """The call's messages, with what the run adds to the opening."""
    placement: Placement


@dataclass(frozen=True)
class Output:
    """What the model wrote for a call."""

    reasoning: str
    text: str
    """All but the reasoning, up to any stop string. `action` is this, parsed."""
    action: Action
    usage: tuple[int, int]
    """The tokens that were read and written."""
    cut_off: bool
    stop_string: str


class AgentPlaythrough:
    """An agent's episode in progress. Calls that it makes at once are answered in their order of arrival."""

    concurrent = True

    def __init__(
        self, task: Task, environment: AgentEnvironment, dialect: Dialect, limits: Limits, adapt: Adapt = list
    ) -> None:
        self.episode, self.matcher = Episode(), CallMatcher()
        self._session = AgentSession(environment, task, self._note)
        self._dialect, self._limits, self._adapt = dialect, limits, adapt
        self._opening: list[Message] = []
        self._written_ids: dict[str, str] = {}
        self._notes: dict[str, None] = {}
        self._limit: StopReason | None = None
        """The limit that the agent's last call ran into."""
        self._lost_key = False

    @property
    def over(self) -> bool:
        return self.episode.stop_reason is not None

    def next_call(self, shows_reasoning: Callable[..., Sequence[bool]] | None = None) -> PendingCall | None:
        """Wait for the agent's next call, starting the agent if need be. Return None once it has ended.

        `shows_reasoning` tells which of some messages, given the tools, keep their reasoning in the prompt.
        """
        while isinstance(event := self._session.next_event(), ModelCall):
            if any(too_deep(tool.parameters) for tool in event.tools):
                event.answer.set_exception(CallRefused(f"a tool's parameters are {_TOO_DEEP}"))
                continue
            messages = self._adapted(event.messages)
            thoughts = [getattr(one, "reasoning", "").strip() for one in messages]
            if shows_reasoning and any(thoughts):
                shown = shows_reasoning(messages, event.tools)
                thoughts = [thought * kept for thought, kept in zip(thoughts, shown, strict=True)]
            pending = PendingCall(event, messages, self.matcher.place(messages, event.tools, thoughts))
            if not self.episode.turns:
                self.episode.messages = as_stored_messages(messages)
                self.episode.tools = list(event.tools)
            if len(self.episode.turns) < self._limits.max_turns:
                return pending
            if self._limit is StopReason.TURN_LIMIT:
                self._session.revoke_key()  # some harnesses retry a 400 for minutes, but not a 401
                self._lost_key = True
                continue
            problem = f"the episode has had its {self._limits.max_turns} turns (limits.max_turns)"
            self.refuse(pending, CallRefused(problem), StopReason.TURN_LIMIT)
        self._finish(event)
        return None

    def replies_in(self, pending: PendingCall) -> list[Message]:
        """Return what a call adds to the turn that it continues, as the model is shown it."""
        shown: list[Message] = []
        for _, alike in groupby(pending.placement.added, type):
            run = list(alike)
            results = [one for one in run if isinstance(one, ToolResult)]
            calls = [ToolCall(name=one.name, arguments="", result=one.content) for one in results]
            ids = [self._written_ids.get(one.call_id, "") for one in results]
            shown += self._dialect.results(calls, ids) or run
        return shown

    def ends_turn(self, pending: PendingCall, output: str) -> bool:
        """Tell whether sampling should stop here. A stop string inside the reasoning ends nothing."""
        _, text = split_reasoning(output, self._dialect.marks)
        if any(stop in text for stop in pending.call.stop_strings):
            return True
        action = self._dialect.parse(text, pending.call.tools)
        return bool(self._calls_in(pending, action)) and self._dialect.ends_turn(action)

    def take_turn(self, pending: PendingCall, output: str, usage: tuple[int, int], *, cut_off: bool) -> None:
        """Answer a call with the model's output."""
        reasoning, text = split_reasoning(output, self._dialect.marks)
        text, stop_string = cut_at_stop(text, pending.call.stop_strings)
        action = self._dialect.parse(text, pending.call.tools)
        self.act(pending, Output(reasoning, text, action, usage, cut_off, stop_string))

    def act(self, pending: PendingCall, output: Output) -> AssistantMessage:
        """Answer a call with a turn that is already parsed, and return the message that the agent gets."""
        index, requests = len(self.episode.turns), self._calls_in(pending, output.action)
        text, reasoning, stop_string = output.action.text, output.reasoning, output.stop_string
        if output.action.requests and not requests:
            # Left as text, as an inference server leaves it: no API has a place for a malformed call.
            text = output.text.strip()
        turn = Turn(index=index, reasoning=reasoning, text=text, branch=pending.placement.branch)
        ids = [f"call_{index}_{position}" for position in range(len(requests))]
        self._written_ids |= {key: well_formed(one.id) for key, one in zip(ids, requests, strict=True)}
        calls = [ToolCall(name=well_formed(one.name), arguments=_as_json(one)) for one in requests]
        reply = AssistantMessage(content=text, reasoning=reasoning, tool_calls=calls, call_ids=ids)
        turn.tool_calls = [call.model_copy() for call in calls]
        self.episode.turns.append(turn)
        self.matcher.add(pending.placement, turn, reply, stop_string)
        stop: Any = "stop_string" if stop_string else "limit" if output.cut_off else "finished"
        self._limit = StopReason.TOKEN_LIMIT if stop == "limit" and not requests else None
        if stop == "limit" and output.usage[1] < (pending.call.max_tokens or math.inf):
            self._note("A reply was cut off by sampling.max_new_tokens or sampling.max_context.")
        pending.call.answer.set_result(Answer(reply, stop, *output.usage, stop_string))
        return reply

    def refuse(self, pending: PendingCall, error: CallRefused, limit: StopReason | None = None) -> None:
        """Answer a call with an error. The agent may go on, as by compacting a context that is full."""
        self._limit = StopReason.CONTEXT_LIMIT if isinstance(error, ContextFull) else limit
        if not isinstance(error, ContextFull):
            self._note(f"A call was refused: {error}.")
        pending.call.answer.set_exception(error)

    def abort(self, cause: str) -> None:
        """End the episode with no score, for a cause that lies outside the policy."""
        self._finish(Ending(failure=cause, outside=True))

    def _adapted(self, messages: Sequence[Message]) -> list[Message]:
        """Add what the run adds to an opening, in every call that begins as the first one did."""
        self._opening = opening = self._opening if self.episode.turns else list(messages)
        if list(map(self.matcher.key_of, messages[: len(opening)])) != list(
            map(self.matcher.key_of, opening)
        ):
            return list(messages)
        return [*with_length_target(self._adapt(opening), self.episode), *messages[len(opening) :]]

    def _calls_in(self, pending: PendingCall, action: Action) -> list[Request]:
        """Return a turn's calls, or none unless the agent can be given them all."""
        names = {tool.name for tool in pending.call.tools}
        # In tags, any element would pass for a call of an unknown tool.
        sound = (_is_readable(one) and (self._dialect.native or one.name in names) for one in action.requests)
        return action.requests if names and all(sound) else []

    def _note(self, line: str) -> None:
        self._notes[line] = None
        _log_once(line)

    def _finish(self, ending: Ending) -> None:
        """Store the agent's report, or why there is none, and decide whose fault that is."""
        log, episode = self._session.close(), self.episode
        state: dict[str, Any] = {LOG: log, "notes": list(self._notes)}
        failure = ending.failure
        try:
            state[REPORT] = {} if failure and ending.report is None else self._checked(ending.report)
        except ValueError as error:
            failure = failure or f"its report cannot be used: {error}"
        # An agent may take the 401 at the turn limit for an outage, though the policy led it there.
        outside = ending.outside and not self._lost_key
        if failure and (outside or not (episode.turns or self._limit)):
            state["error"], reason = f"the agent failed: {failure}", StopReason.ERROR
        elif ending.timed_out:
            state[FAILURE], reason = failure, StopReason.TIME_LIMIT
        else:
            state[FAILURE], said = failure, state.get(REPORT, {}).get("stop_reason")
            usual = StopReason.CRASHED if failure else StopReason.COMPLETED
            reason = self._limit or (StopReason(said) if said in _LIMITS else usual)
        if reason in (StopReason.ERROR, StopReason.CRASHED, StopReason.TIME_LIMIT):
            last = log.strip().rpartition("\n")[2]
            _log_once(
                f"An agent failed: {failure}" + (f". Its log ends: {middle_cut(last, 300)}" if last else "")
            )
        episode.state, episode.stop_reason = {key: one for key, one in state.items() if one}, reason

    def _checked(self, given: Any) -> dict[str, Any]:
        """Validate a report, and line up its lists with the turns."""
        try:
            # A plug-in's report may hold anything.
            plain = json.loads(well_formed(json.dumps(given, default=to_jsonable_python, ensure_ascii=False)))
            if too_deep(plain):
                raise ValueError(f"it is {_TOO_DEEP}")
            report = Report.model_validate(plain)
        except ValidationError as error:
            raise ValueError(FieldRefusal.of(error)) from error
        except (TypeError, RecursionError) as error:
            raise ValueError(error) from error
        count, final = len(self.episode.turns), self.matcher.final_tries()
        for name, values in report.reward.items():
            if isinstance(values, list) and len(values) != count:
                if len(values) != len(final):
                    raise ValueError(f"{name} has {len(values)} values, for {count} answered calls")
                report.reward[name] = list(map(dict(zip(final, values, strict=True)).get, range(count)))
        return report.stored()


def new_playthrough(
    task: Task, environment: Environment, dialect: Dialect, limits: Limits, adapt: Adapt = list
) -> Playthrough | AgentPlaythrough:
    if isinstance(environment, AgentEnvironment):
        return AgentPlaythrough(task, environment, dialect, limits, adapt)
    return Playthrough(task, environment, dialect, limits, adapt)


def cut_at_stop(text: str, stop_strings: Sequence[str]) -> tuple[str, str]:
    """Return the text before its first stop string, and that string if there is one."""
    start, stop = min(
        ((text.index(one), one) for one in stop_strings if one in text), default=(len(text), "")
    )
    return text[:start], stop


def _is_readable(request: Request) -> bool:
    """Tell whether a call is well formed for any client. Python's JSON also takes NaN and infinities."""
    if request.problem or too_deep(request.arguments):
        return False
    try:
        json.dumps(request.arguments, allow_nan=False)
    except ValueError:
        return False
    return True


def _as_json(request: Request) -> str:
    """Return a call's arguments as a JSON object: as the model spelt them, if it wrote JSON."""
    try:
        as_written = json.loads(request.text) == request.arguments
    except (ValueError, RecursionError):
        as_written = False
    return well_formed(request.text if as_written else json.dumps(request.arguments, ensure_ascii=False))


@lru_cache(maxsize=1000)
def _log_once(line: str) -> None:
    """Print a line for the run's log, unless another episode has."""
    print(line, file=sys.stderr, flush=True)
