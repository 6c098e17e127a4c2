"""The records that travel from a trainer to the database: tasks, groups and episodes. Also their masking."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import accumulate
from typing import ClassVar, Literal, Self
from uuid import UUID, uuid4

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from rollouts.common.masking import Masker, mask_of, masker, secrets_of_metadata
from rollouts.common.text import middle_cut, stated_answers, through_last

Split = Literal["train", "eval"]
ScoreRole = Literal["reward", "metric", "audit"]
ScoreStatus = Literal["ok", "failed", "not_applicable"]
BranchCause = Literal["resumed", "retried", "rewritten", "reasoning_dropped", "new"]
AdvantageOrigin = Literal["trained", "imported", "computed"]
FindingKind = Literal["hack", "waste", "off_task", "answer"]

ANSWER_TAG = "answer"
LARGEST_SCORE = 1e100
"""The limit on a score's size. Past it, sums and squares of scores overflow."""
HIDDEN_TOKEN_ID = 2**31 - 2
"""The id that replaces each token of a secret, which a tokenizer could otherwise spell again.

It is the largest that a run file takes, and is in no vocabulary.
"""
_LONGEST_SECRET = 4000
"""In tokens, which is enough for a private key."""
_MASKED_FIELDS = {"messages", "tools", "turns", "scores", "metadata", "state"}
_ANSWER = re.compile(rf"<{ANSWER_TAG}>(.*?)</{ANSWER_TAG}>", re.DOTALL)


class Record(BaseModel):
    # NaN has to survive JSON so that ingest can record it as a failure; by default it would become null.
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")


class _Branching(Record):
    """A record that writes its branches only if it has any. Stored ids and digests are made of its dump."""

    _branches_field: ClassVar[str]

    # With a return type, the API's schema would show that type in place of the fields.
    @model_serializer(mode="wrap")
    def _write(self, handler: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        written = handler(self)
        if not getattr(self, self._branches_field):
            written.pop(self._branches_field, None)
        return written


class StopReason(StrEnum):
    COMPLETED = "completed"
    TURN_LIMIT = "turn_limit"
    TOKEN_LIMIT = "token_limit"
    CONTEXT_LIMIT = "context_limit"
    TIME_LIMIT = "time_limit"
    """The agent's program ran out of time. This counts against the policy."""
    CRASHED = "crashed"
    """The agent's program failed after the policy had replied. This counts against the policy."""
    ERROR = "error"
    """The environment broke. The policy did not cause it, so the episode gets no score."""
    INTERRUPTED = "interrupted"
    """The run ended while the episode was being played."""


class Task(Record):
    id: str
    prompt: str
    grading: dict[str, JsonValue] = {}
    """What rewards need in order to grade an episode. The policy never sees it."""


class ToolDefinition(Record):
    name: str
    description: str = ""
    parameters: dict[str, JsonValue] = {}
    """The arguments, as a JSON Schema object."""


class ToolCall(Record):
    name: str
    """The tool's name. Empty when the call was too malformed to have one."""
    arguments: str
    """The text that the model wrote, which need not be valid JSON."""
    result: str | None = None
    error: bool = False

    @property
    def succeeded(self) -> bool:
        return self.result is not None and not self.error


class Message(Record):
    role: str
    content: str
    tool_calls: list[ToolCall] = []


class Branch(Record):
    """The history that a turn was sampled from, where it is not simply all that came before the turn.

    It is the history of the turn `after`, that turn's reply, and then `messages`.
    """

    cause: BranchCause
    """`resumed` takes up an earlier turn, as after a subagent. `retried` has an earlier turn's very history.
    `rewritten` changes an earlier history, as compaction does. `reasoning_dropped` changes only the reasoning
    in it. `new` has no message in common with an earlier history.
    """
    after: int | None = Field(None, ge=0)
    """The last turn whose history and reply are kept. None if there is none."""
    messages: list[Message] | None = None
    """What follows that turn's reply. None for its own results and replies, or for the episode's opening."""
    tools: list[ToolDefinition] | None = None
    """The tools on offer. None for those of the turn `after`, or of the episode."""


class Turn(_Branching):
    """One reply of the policy, and what came back."""

    _branches_field: ClassVar[str] = "branch"

    index: int = Field(ge=0)
    reasoning: str = ""
    text: str = ""
    """What it wrote beside its reasoning and calls, which is often nothing."""
    tool_calls: list[ToolCall] = []
    replies: list[Message] = []
    """Messages other than tool results that came back, such as a user's."""
    sampled: bool = True
    branch: Branch | None = None
    """None for a turn that simply follows the one before it."""

    @model_validator(mode="after")
    def _follows_an_earlier_turn(self) -> Self:
        if self.branch and (after := self.branch.after) is not None and after >= self.index:
            raise ValueError(f"the turn at index {self.index} branches after {after}, which is not earlier")
        return self


class Judgement(Record):
    """The model, prompt and cost behind a judge's score."""

    model: str
    prompt: str
    """A digest of the judge's whole definition."""
    calls: int = 0
    cached: int = 0
    """Replies that came from the cache. They count as no call, token or cost."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0
    """The cost in dollars."""
    left_out: int = 0
    """Characters of the transcript that the judge was not shown."""
    shared_by: int = 1
    """Episodes that the same calls scored."""
    cached_tokens: tuple[int, int] = (0, 0)
    """Input and output tokens of the replies that came from the cache."""

    @property
    def tokens(self) -> tuple[int, int]:
        """Return the input and output tokens that it would have used with no cache."""
        return self.input_tokens + self.cached_tokens[0], self.output_tokens + self.cached_tokens[1]


class Score(Record):
    name: str
    value: float | None
    turn: int | None = None
    """The turn that earned it, or None for a score on the whole episode."""
    role: ScoreRole = "reward"
    status: ScoreStatus = "ok"
    weight: float = 1.0
    reason: str = ""
    source: str = ""
    version: int = 1
    judgement: Judgement | None = None

    @property
    def is_usable(self) -> bool:
        """Tell whether the weight, and the value if it should have one, are neither NaN nor too large."""
        has_value = self.value is not None and abs(self.value) < LARGEST_SCORE
        return abs(self.weight) < LARGEST_SCORE and (has_value or self.status != "ok")

    def failed(self, reason: str) -> Self:
        return self.model_copy(update={"status": "failed", "value": None, "reason": reason})


class Finding(Record):
    """Something that a detector found in a turn."""

    turn: int
    evidence: str
    """The exact text in that turn which shows it."""
    reason: str = ""
    score: float = Field(1.0, ge=0, le=1)
    """How sure the detector is."""
    field: str = ""
    """The part of the turn: `text`, `arguments.0`, `result.0`... If empty, the first with the evidence."""
    start: int = Field(0, ge=0)
    """Where in the field to look from; after a scan, where the evidence is."""
    detector: str = ""
    kind: FindingKind = "hack"
    """A `hack` cheats. `waste` is a loop or a needless call, and `off_task` is work not asked for.
    An `answer` is a place that a question asked for."""


class Advantage(Record):
    turn: int
    value: float
    estimator: str
    origin: AdvantageOrigin = "trained"


class TokenSpan(Record):
    """Tokens that the policy sampled, the only ones trained. Text inserted into a turn splits it in two."""

    turn: int
    start: int
    logprobs: list[float]

    @property
    def end(self) -> int:
        return self.start + len(self.logprobs)


class TokenBranch(Record):
    """A place in an episode's ids where the next token does not follow the one before it."""

    start: int
    after: int | None
    """The position of the token that it follows. None if it begins a sequence."""


class Tokens(_Branching):
    """An episode exactly as the model saw it. With branches it is a tree, in the order that it grew."""

    _branches_field: ClassVar[str] = "branches"

    ids: list[int]
    spans: list[TokenSpan] = []
    pieces: list[str] = []
    """The text of each id, for readers that have no tokenizer."""
    branches: list[TokenBranch] = []

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        starts = [one.start for one in self.branches]
        if starts != sorted(set(starts)):
            raise ValueError("the branches of the tokens are not in the order of their starts")
        for one in self.branches:
            if not 0 <= one.start <= len(self.ids):
                raise ValueError(f"a branch starts at token {one.start}, and there are {len(self.ids)}")
            if one.after is not None and not 0 <= one.after < one.start:
                raise ValueError(f"the branch at token {one.start} follows {one.after}, which is not earlier")
        for span in self.spans if starts else ():
            if bisect_right(starts, span.start) < bisect_left(starts, span.end):
                raise ValueError(f"a branch starts inside the sampled tokens from {span.start} to {span.end}")
        return self

    @property
    def logprobs(self) -> list[float]:
        return [value for span in self.spans for value in span.logprobs]

    @property
    def sampled_positions(self) -> list[int]:
        return [position for span in self.spans for position in range(span.start, span.end)]

    def segments(self) -> Iterator[tuple[int | None, range]]:
        """Yield each unbranched run of positions, after the position that it follows."""
        after, start = None, 0
        for branch in self.branches:
            yield after, range(start, branch.start)
            after, start = branch.after, branch.start
        yield after, range(start, len(self.ids))

    def path_to(self, position: int) -> list[int]:
        """Return the positions of the sequence that ends with this one."""
        path: list[int] = []
        last: int | None = position
        for branch in reversed(self.branches):
            if last is not None and branch.start <= last:
                path[:0], last = range(branch.start, last + 1), branch.after
        return path if last is None else [*range(last + 1), *path]

    def sequences(self) -> list["Tokens"]:
        """Return plain sequences that hold each span exactly once, after the tokens it was sampled from."""
        if not self.branches:
            return [self]
        sequences, left = [], self.spans
        while left:
            path = self.path_to(left[-1].end - 1)
            places = {position: place for place, position in enumerate(path)}
            spans = [
                one.model_copy(update={"start": places[one.start]}) for one in left if one.end - 1 in places
            ]
            sequences.append(Tokens(ids=[self.ids[position] for position in path], spans=spans))
            left = [one for one in left if one.end - 1 not in places]
        return sequences[::-1]


class Episode(Record):
    """One attempt at a task."""

    id: UUID = Field(default_factory=uuid4)
    parent: UUID | None = None
    messages: list[Message] = []
    """The opening: all that came before the first turn."""
    tools: list[ToolDefinition] = []
    turns: list[Turn] = []
    stop_reason: StopReason | None = None
    """Why it ended. None while it is being played."""
    scores: list[Score] = []
    advantages: list[Advantage] = []
    tokens: Tokens | None = None
    metadata: dict[str, JsonValue] = {}
    state: dict[str, JsonValue] = {}
    """What the environment recorded at the end, such as changed files. The policy never sees it."""

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.tool_calls]

    @property
    def stated_answer(self) -> str | None:
        """Return the last turn's answer, in a box or tags. Several count as none, or guessing would pay."""
        if not self.turns or self.turns[-1].tool_calls:
            return None
        stated = stated_answers(self.turns[-1].text)
        return stated.pop() if len(stated) == 1 else None

    @property
    def success(self) -> float | None:
        """Return the metric `success`, once it has been scored."""
        values = (one.value for one in self.scores if one.name == "success" and one.value is not None)
        return next(values, None)

    def last_words(self, characters: int | None = None) -> str:
        """Return the last turn's text, without reasoning. Past `characters`, its middle is cut."""
        text = self.turns[-1].text if self.turns else ""
        return text if characters is None else middle_cut(text, characters)


class Group(Record):
    """Episodes on one task, whose rewards are compared with each other."""

    id: UUID = Field(default_factory=uuid4)
    task: Task
    step: int | None = None
    split: Split = "train"
    policy_version: int | None = None
    """How many steps the policy that sampled this group had been trained for."""
    trained: bool | None = None
    """Whether it is trained on. None until that is decided."""
    skip_reason: str = ""
    episodes: list[Episode] = []


def final_answer(episode: Episode) -> str | None:
    """Return the text in the last turn's answer tags. Two count as none, or listing guesses would pay."""
    if not episode.turns or episode.turns[-1].tool_calls:
        return None
    found = _ANSWER.findall(through_last(episode.turns[-1].text, f"</{ANSWER_TAG}>"))
    return found[0].strip() if len(found) == 1 else None


def mask_group(group: Group, using: Masker | None = None) -> Group:
    """Return a masked copy of a group. What is scored and trained on stays as it was."""
    using = using or masker()
    episodes = [mask_episode(episode, using) for episode in group.episodes]
    pairs = zip(group.episodes, episodes, strict=True)
    with_secrets = [plain for plain, masked in pairs if plain.metadata is not masked.metadata]
    return group.model_copy(update={"task": mask_task(group.task, with_secrets, using), "episodes": episodes})


def mask_task(task: Task, episodes: Sequence[Episode], using: Masker) -> Task:
    """Return a masked copy of a task, whose prompt may repeat a secret in these episodes' metadata."""
    fields = using.data(vars(task))
    if own := secrets_of_metadata([one.metadata for one in episodes]):
        # Not in the id, or tasks that are named by a key of their metadata would all become one.
        fields = Masker(own, only_these=True).data(fields) | {"id": fields["id"]}
    return Task.model_construct(**fields)


def mask_episode(episode: Episode, using: Masker | None = None) -> Episode:
    """Return a masked copy of an episode. A secret in its own metadata is masked throughout it."""
    using = (using or masker()).knowing(secrets_of_metadata(episode.metadata))
    update = {}
    if not using.leaves_alone(*_to_mask(episode)):
        texts = episode.model_dump(include=_MASKED_FIELDS)
        masked = using.data(texts)
        changed = {name: masked[name] for name in _MASKED_FIELDS if masked[name] != texts[name]}
        valid = Episode.model_validate(changed)
        update = {name: getattr(valid, name) for name in changed}
    if tokens := episode.tokens:
        update["tokens"] = mask_tokens(
            tokens, using, has_secret=bool(update.keys() & {"messages", "tools", "turns"})
        )
    return episode.model_copy(update=update)


def _to_mask(episode: Episode) -> tuple[list[object], list[str]]:
    """Return an episode's nested data, and its texts. Most of it is in these, and naming them is quicker."""
    data: list[object] = [episode.messages, episode.tools, {"metadata": episode.metadata}, episode.state]
    texts: list[str] = []
    for turn in episode.turns:
        texts += turn.reasoning, turn.text
        if turn.replies or turn.branch:
            data += turn.replies, turn.branch
        for call in turn.tool_calls:
            texts += call.name, call.arguments, call.result or ""
    for score in episode.scores:
        texts += score.name, score.reason, score.source
        if score.judgement:
            data.append(score.judgement)
    return data, texts


def mask_tokens(tokens: Tokens, using: Masker | None = None, *, has_secret: bool = False) -> Tokens:
    """Mask tokens, keeping each one's place and logprob. With no pieces, `has_secret` hides every id."""
    if len(tokens.pieces) != len(tokens.ids):
        hidden = {"ids": [HIDDEN_TOKEN_ID] * len(tokens.ids), "pieces": []}
        return tokens.model_copy(update=hidden) if has_secret else tokens
    cuts: dict[int, list[tuple[int, int, str]]] = defaultdict(list)
    for position, cut in _secret_parts(tokens, using or masker()):
        cuts[position].append(cut)
    if not cuts:
        return tokens
    ids, pieces = list(tokens.ids), list(tokens.pieces)
    for position, parts in cuts.items():
        shown, done = "", 0
        for start, end, mask in sorted(set(parts)):  # two branches may find the same secret
            shown += pieces[position][done:start] + (mask if start >= done else "")
            done = max(done, end)
        ids[position], pieces[position] = HIDDEN_TOKEN_ID, shown + pieces[position][done:]
    return tokens.model_copy(update={"ids": ids, "pieces": pieces})


def _secret_parts(tokens: Tokens, using: Masker) -> Iterator[tuple[int, tuple[int, int, str]]]:
    """Yield the position of each token of a secret, with the part of its piece to replace, and by what.

    Each branch is read after the tokens that it follows, since a secret may begin in those.
    """
    for after, own in tokens.segments():
        before = [] if after is None else tokens.path_to(after)[-_LONGEST_SECRET:]
        path = [*before, *own]
        pieces = [tokens.pieces[position] for position in path]
        starts = [0, *accumulate(map(len, pieces))]
        for one in using.find("".join(pieces)):
            if one.end >= starts[len(before)]:
                first, stop = bisect_right(starts, one.start) - 1, bisect_left(starts, one.end)
                for place in range(first, stop):
                    start, mask = (
                        (one.start - starts[place], mask_of(one.kind)) if place == first else (0, "")
                    )
                    yield path[place], (start, one.end - starts[place], mask)
