"""The logging client, which sends another trainer's episodes to a Turnlens server."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar
from uuid import NAMESPACE_URL, UUID, uuid4, uuid5

from turnlens._transport.outbox import Outbox, encode
from turnlens._transport.spool import Address, strip_credentials

DEFAULT_URL = "http://127.0.0.1:8000"
_P = ParamSpec("_P")
_Logger = TypeVar("_Logger", "Client", "LiveGroup")


@dataclass(kw_only=True)
class ChatEpisode:
    """An episode as a trainer has it. Each message of the assistant is a turn.

    Attributes:
        messages, tools: In the shape of OpenAI's chat API, or Anthropic's. An assistant's message that did
            not follow from all those before it has a `branch`, as in a JSONL download.
        reward: A total, or a dict by name. Each value of the dict is a number for the outcome, or a list
            with a number for each turn. None means that a reward does not apply, and NaN that it failed.
        weights: By the names in `reward`. A reward whose weight is misspelt counts as failed.
        metrics: Scores that are not trained on. Alarms compare reward with `success`, the ground truth.
        advantage: A number, or one for each turn. If no episode of a group has one, each gets the z-score
            of its total reward, marked as computed. NaN is reported, and never replaced.
        opening: How many messages are the prompt. Set it if the assistant speaks there, as in an example.
        stop_reason: `completed`, `turn_limit`, `token_limit`, `context_limit`, `time_limit`, `crashed`
            or `error`. Only `error` is not the policy's doing.
        metadata: Anything else to keep with the episode.
    """

    messages: Sequence[Any]
    reward: float | Mapping[str, float | Sequence[float | None] | None] | None = None
    weights: Mapping[str, float] = field(default_factory=dict)
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    advantage: float | Sequence[float] | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    opening: int = 0
    stop_reason: Literal[
        "completed", "turn_limit", "token_limit", "context_limit", "time_limit", "crashed", "error"
    ] = "completed"
    metadata: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Controls:
    """What the team has asked of the run, as the server last reported it. The training loop obeys it."""

    blocked: frozenset[str] = frozenset()
    weights: Mapping[str, float] = field(default_factory=dict)
    penalties: Mapping[str, float] = field(default_factory=dict)
    pause: bool = False
    cancel: bool = False
    number: int = 0
    """The number of the last control that is included."""


def _warn_on_error(
    method: Callable[Concatenate[_Logger, _P], None],
) -> Callable[Concatenate[_Logger, _P], None]:
    """Turn a method's exception into a warning, so that logging never stops a training."""

    @functools.wraps(method)
    def guarded(client: _Logger, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            method(client, *args, **kwargs)
        except Exception as error:
            client._outbox.warn(f"{method.__name__} logged nothing: {type(error).__name__}: {error}")

    return guarded


class LiveGroup:
    """A group whose episodes show as they are played. `Client.start_group` makes one.

    Leaving its `with` block without `finish` ends the episodes as interrupted, and so does the run's end.
    """

    _outbox: Outbox
    _head: Mapping[str, Any]
    _finished = False
    _sent: dict[tuple[int, int], int]
    """Messages, by process and position. A forked child's may arrive first, so it sends all again."""

    @classmethod
    def _start(cls, outbox: Outbox, head: Mapping[str, Any]) -> Self:
        group = cls()
        group._outbox, group._head, group._sent = outbox, head, {}
        return group

    @_warn_on_error
    def log_turns(self, position: int, episode: ChatEpisode) -> None:
        """Log the messages that an episode has gained. `position` is its place in the list for `finish`.

        Give the episode with all its messages so far. Rewards, and changes to earlier messages, wait for
        `finish`. Threads may each log their own episode.
        """
        self._check_open()
        messages, key = list(episode.messages), (os.getpid(), position)
        if len(messages) == (sent := self._sent.get(key, 0)):
            return
        # It begins at a turn, so that a result comes with the call that it answers.
        places = range(episode.opening, min(sent + 1, len(messages)))
        starts = [place for place in places if _is_reply(messages[place])]
        if len(starts) > 1:
            part = {"first_turn": len(starts) - 1, "messages": messages[starts[-1] :]}
        else:
            part = {name: getattr(episode, name) for name in ("opening", "tools", "metadata")}
            part["messages"] = messages
        unsent = encode(episode.metadata) if episode.metadata and "metadata" not in part else b""
        self._outbox.add("turns", encode({"group": self._head, "position": position, **part}), unsent)
        self._sent[key] = len(messages)

    @_warn_on_error
    def finish(self, episodes: Iterable[ChatEpisode]) -> None:
        """Log the whole episodes as `Client.log_group` does, in place of the turns that were shown."""
        self._check_open()
        self._finished = True
        try:
            _log_group(self._outbox, self._head, episodes)
        finally:
            self._outbox.add("closed", encode(self._head["id"]))

    def _check_open(self) -> None:
        if self._finished:
            raise RuntimeError("the group is finished")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not self._finished:
            self.finish([])


class Client:
    """Logs one run. Only `flush` and `close` wait, and nothing raises: problems go to the `turnlens` logger.

    Args:
        name, experiment, project: Where the run goes. A project is a name or an id.
        config: Settings to show with the run. Secrets in them are masked.
        key: Any text or UUID that names a training across its restarts. Processes that give the same key
            log to the same run, unless one trains afresh. Give `project` too if others might choose it.
        resumed_from: The step of the checkpoint that this start continues from. 0 is a fresh training.
        attempt: A name for this start, such as a job id. Processes that give the same name, and start from
            the same checkpoint, count as one start whenever they run.
        url, token: The server and an API token, in place of TURNLENS_URL and TURNLENS_TOKEN.
    """

    def __init__(
        self,
        name: str = "",
        *,
        experiment: str = "",
        project: str = "",
        config: Mapping[str, Any] | None = None,
        key: str | None = None,
        resumed_from: int | None = None,
        attempt: str | int | None = None,
        url: str | None = None,
        token: str | None = None,
    ) -> None:
        self._server = strip_credentials(url or os.environ.get("TURNLENS_URL") or DEFAULT_URL)
        run = {"name": str(name), "experiment": str(experiment), "project": str(project)}
        token = (token or os.environ.get("TURNLENS_TOKEN", "")).strip()
        self._acknowledged = 0
        address = Address(url=self._server, run=uuid4() if key is None else _run_id(project, key))
        label = "" if attempt in (None, "") else uuid5(NAMESPACE_URL, ascii(str(attempt))).hex
        self._outbox = Outbox(address, token, label)
        self._outbox.begin(run, config or {}, resumed_from)

    @property
    def id(self) -> UUID:
        """The run's id. A new training under a used `key` gets its own once the server has seen that."""
        return self._outbox.run

    @property
    def url(self) -> str:
        """The address of the run's page."""
        return f"{self._server}/runs/{self.id}"

    @_warn_on_error
    def log_group(
        self,
        episodes: Iterable[ChatEpisode],
        *,
        step: int | None = None,
        task: str | int | None = None,
        split: Literal["train", "eval"] = "train",
        grading: Mapping[str, Any] | None = None,
        policy_version: int | None = None,
    ) -> None:
        """Log all the episodes that were sampled together for one task. They are copied at once."""
        _log_group(self._outbox, _group_head(step, task, split, grading, policy_version), episodes)

    def start_group(
        self,
        *,
        step: int | None = None,
        task: str | int | None = None,
        split: Literal["train", "eval"] = "train",
        grading: Mapping[str, Any] | None = None,
        policy_version: int | None = None,
    ) -> LiveGroup:
        """Begin a group whose episodes are logged turn by turn. The arguments are those of `log_group`."""
        return LiveGroup._start(self._outbox, _group_head(step, task, split, grading, policy_version))

    @_warn_on_error
    def log_episode(
        self,
        episode: ChatEpisode,
        *,
        step: int | None = None,
        task: str | int | None = None,
        split: Literal["train", "eval"] = "eval",
    ) -> None:
        """Log an episode that belongs to no group."""
        self.log_group([episode], step=step, task=task, split=split)

    @_warn_on_error
    def log_step(
        self,
        step: int,
        metrics: Mapping[str, float] | None = None,
        *,
        split: Literal["train", "eval"] = "train",
        seconds: float = 0,
    ) -> None:
        """End a step, or the evaluation after it. The means of its episodes are added to `metrics`.

        Without this call, a step ends when episodes of two steps later arrive. Metrics from several
        processes are averaged, weighted by their numbers of episodes.
        """
        numbers, others = _split_numbers(metrics or {})
        if others:
            self._outbox.warn(f"these metrics are not numbers, and were left out: {', '.join(others)}")
        self._outbox.add(
            "steps", encode({"step": step, "split": split, "seconds": seconds, "metrics": numbers})
        )

    @property
    def controls(self) -> Controls:
        """The controls that the team has sent, as of the server's latest response."""
        if not (receipt := self._outbox.uploader.controls):
            return Controls()
        wanted = receipt["wanted"]
        return Controls(
            blocked=frozenset(wanted["blocked"]),
            weights=wanted["weights"],
            penalties=wanted["penalties"],
            pause=receipt["pause"],
            cancel=receipt["cancel"],
            number=max((item["number"] for item in receipt["items"]), default=0),
        )

    @_warn_on_error
    def acknowledge(self, controls: Controls, step: int) -> None:
        """Report that these controls apply from this step on. Call it before logging the step."""
        if controls.number > self._acknowledged:
            self._acknowledged = controls.number
            self._outbox.add("acknowledged", encode({"number": controls.number, "step": step}))

    def flush(self, timeout: float = 60) -> bool:
        """Send what is logged, and return whether the server has it all. Give up if the server is down."""
        return self._outbox.flush(timeout)

    def close(self, *, failed: bool = False, timeout: float = 60) -> bool:
        """End the run and flush. What is not sent stays on disk for `turnlens sync`.

        Python's exit closes the client too, as failed after an uncaught exception. Use `with` to have
        `sys.exit(1)` count as failed.
        """
        return self._outbox.close(failed=failed, timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close(failed=error is not None and not (isinstance(error, SystemExit) and not error.code))


def _group_head(
    step: int | None, task: object, split: str, grading: Mapping[str, Any] | None, version: int | None
) -> dict[str, Any]:
    place = {"step": step, "split": split, "task": task, "policy_version": version}
    return {"id": uuid4(), **place, "grading": grading or {}}


def _log_group(outbox: Outbox, head: Mapping[str, Any], episodes: Iterable[ChatEpisode]) -> None:
    members = list(episodes)
    outbox.count(len(members))
    fields = [{**vars(one)} if isinstance(one, ChatEpisode) else {**one} for one in members]
    if members:
        outbox.add("groups", encode({**head, "episodes": fields}))


def _is_reply(message: Any) -> bool:
    role = message.get("role") if isinstance(message, Mapping) else getattr(message, "role", None)
    return bool(role == "assistant")


def _run_id(project: str, key: str) -> UUID:
    try:
        return UUID(str(key))
    except ValueError:
        return uuid5(NAMESPACE_URL, ascii(("turnlens", project, str(key))))


def _split_numbers(metrics: Mapping[str, Any]) -> tuple[dict[str, float], list[str]]:
    """Return the metrics that are numbers, and the names of the others."""
    numbers = {}
    for name, value in metrics.items():
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
    others = [str(name) for name, value in metrics.items() if str(name) not in numbers and value is not None]
    return numbers, others
