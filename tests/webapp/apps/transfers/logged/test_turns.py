"""Episodes that are logged turn by turn. The real `LiveGroup` cuts them up, and the tests order the parts."""

import json
import random
from collections import defaultdict
from datetime import timedelta
from itertools import count
from uuid import uuid4

import pytest
from django.db.models import TextField
from django.db.models.functions import Cast
from django.utils import timezone

from rollouts.formats.chat_writer import chat_of
from tests.support.branched import branched
from tests.support.chats import chat
from tests.support.web import text_of
from turnlens import ChatEpisode
from turnlens.client import LiveGroup
from webapp.apps.behaviours.models import Unscanned
from webapp.apps.discovery.models import EpisodeTraits
from webapp.apps.discovery.traits import store_traits
from webapp.apps.runs.models import Run
from webapp.apps.transcripts import search
from webapp.apps.transcripts.records import episode_record, load_full
from webapp.apps.transfers.logged import backlog
from webapp.apps.transfers.logged.senders import end_silent_runs

KEY = "hf_" + "aB3dE5fG7hJ9kL1mN2pQ4rS6tU8vW0xYz"
AS_TEXT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where was Ada born?"},
    {"role": "assistant", "content": "<search>Ada</search>"},
    {"role": "user", "content": "<information>In Lima.</information>"},
    {"role": "assistant", "content": "Lima"},
]
ANTHROPIC = [
    {"role": "user", "content": "Where was Ada born?"},
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {"q": "Ada"}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "In Lima."}]},
    {"role": "assistant", "content": [{"type": "text", "text": "Lima"}]},
]
OTHER_ROLES = [{"role": role, "content": f"{role} {n}"} for n in range(3) for role in ("human", "gpt")]
CHATS = [chat("ada", "bo"), AS_TEXT, ANTHROPIC, OTHER_ROLES, chat_of(branched())["messages"]]


class Items(list):
    """Takes the place of an outbox."""

    def add(self, part, item, metadata=b""):
        self.append((part, json.loads(item)))

    def count(self, episodes):
        pass

    def warn(self, text):
        pytest.fail(text)


class Trainer:
    def __init__(self, api, run_id=None):
        self.api, self.id, self.sender, self.numbers = api, run_id or uuid4(), str(uuid4()), count(1)

    def send(self, items=(), logged=0, **batch):
        lists = defaultdict(list)
        for part, item in items:
            lists[part].append(item)
        body = {"sender": self.sender, "number": next(self.numbers), **lists, **batch}
        answer = self.api.post(f"/api/v1/runs/{self.id}/batches?logged={logged}", body, "application/json")
        assert answer.status_code == 200, answer.text
        return answer.json()["refused"]

    @property
    def run(self):
        return Run.objects.get(id=self.id)

    def go_silent(self):
        self.run.senders.update(seen_at=timezone.now() - timedelta(hours=1))
        end_silent_runs()


@pytest.fixture
def trainer(api):
    return Trainer(api)


def played(*chats, kept=None, step=1):
    """Log after every message, and then finish with the first `kept` episodes."""
    group = LiveGroup._start(items := Items(), {"id": uuid4(), "step": step})
    for position, messages in enumerate(chats):
        for end in range(1, len(messages) + 1):
            group.log_turns(position, ChatEpisode(messages=messages[:end], tools=[{"name": "search"}]))
    whole = [ChatEpisode(messages=one, reward=n, metadata={"n": n}) for n, one in enumerate(chats)]
    group.finish(whole[:kept])
    return items


def stored(run):
    """All that a run holds, but for its ids."""
    episodes = [
        (
            episode_record(one).model_dump(exclude={"id"}),
            (one.task.key, one.task.prompt, one.group.trained, one.group.skip_reason),
            (one.step, one.turn_count, one.call_count, one.reward, one.advantage),
        )
        for one in load_full(run.episodes.order_by("reward"))
    ]
    return episodes, run.episode_count, list(run.steps.values_list("number", "metrics"))


def test_an_episode_shows_as_it_grows_and_is_scored_when_its_group_comes(trainer, page):
    items, seen = played(chat("ada", "bo")), []
    for item in items[:-2]:
        assert trainer.send([item]) == []
        row = trainer.run.episodes.get()
        seen.append([[call.result is not None for call in turn.tool_calls] for turn in row.turn_records()])
        assert (row.stop_reason, row.reward, row.whole_prompt) == ("", None, "Where was Ada born?")
    assert seen == [[], [[False]], [[True]], [[True], [False]], [[True], [True]], [[True], [True], []]]
    assert [len(item["messages"]) for _, item in items[:-2]] == [1, 2, 3, 1, 2, 1]
    assert "Ada was born in Lima." in text_of(page.get(row.get_absolute_url()))
    assert not Unscanned.objects.filter(episode=row).exists()
    trainer.send(items[-2:])
    ended = trainer.run.episodes.get()
    assert (ended.id, ended.stop_reason, ended.reward, ended.turn_count) == (row.id, "completed", 0, 3)
    assert Unscanned.objects.filter(episode=row).exists()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_any_order_and_repetition_ends_as_the_whole_group_alone_does(api, trainer, seed):
    rng, items = random.Random(seed), played(*CHATS)
    sent = [*items, *rng.choices(items, k=8)]
    if seed:
        rng.shuffle(sent)
    while batch := sent[: rng.randint(1, 8)]:
        assert trainer.send(batch) == []
        del sent[: len(batch)]
    trainer.send(ending="finished")
    (plain := Trainer(api)).send(played(*CHATS)[-2:-1], ending="finished")
    assert stored(trainer.run) == stored(plain.run)
    assert trainer.run.senders.get().received == len(CHATS)


@pytest.mark.parametrize("order", [1, -1])
def test_an_episode_that_is_never_finished_keeps_its_turns_in_any_order(trainer, order):
    for item in played(chat("ada", "bo"))[:-2][::order]:
        trainer.send([item])
    trainer.send(ending="failed")
    row = trainer.run.episodes.get()
    assert (row.stop_reason, row.group.trained, row.task.prompt) == (
        "interrupted",
        False,
        "Where was Ada born?",
    )
    assert (row.opening.request, row.opening.tools[0]["name"]) == ("Where was Ada born?", "search")
    calls = [(call.arguments, call.result) for turn in row.turn_records() for call in turn.tool_calls]
    assert calls == [("ada", "Ada was born in Lima."), ("bo", "Ada was born in Lima.")]


def test_an_episode_goes_on_after_a_silence_and_is_read_again(trainer):
    items = played(chat("ada", answer="Callao"), chat())
    trainer.send(items[:3])
    trainer.go_silent()
    row = trainer.run.episodes.get()
    assert (trainer.run.status, row.stop_reason) == ("failed", "interrupted")
    search.index_some()
    store_traits(trainer.run, [row.id])
    trainer.send(items[3:4])
    row = trainer.run.episodes.get()
    assert (trainer.run.status, row.stop_reason, row.turn_count, row.group.trained) == (
        "running",
        "",
        2,
        None,
    )
    trainer.go_silent()
    trainer.send(items[4:])
    row = trainer.run.episodes.get(id=row.id)
    assert (row.stop_reason, row.group.trained, row.group.skip_reason) == ("completed", True, "")
    assert not EpisodeTraits.objects.filter(episode=row).exists()
    search.index_some()
    assert search.matching_ids(trainer.run.episodes.order_by("id"), "callao", 5) == [row.id]


@pytest.mark.parametrize("order", [1, -1])
def test_an_episode_that_its_group_leaves_out_is_interrupted_and_moves_no_mean(trainer, order):
    for item in played(chat(), chat(), chat("ada"), kept=2)[::order]:
        trainer.send([item])
    trainer.send(steps=[{"step": 1}])
    rows = trainer.run.episodes.order_by("reward").values_list("stop_reason", "turn_count", "group__trained")
    assert list(rows) == [("completed", 1, True), ("completed", 1, True), ("interrupted", 2, True)]
    assert trainer.run.steps.get().metrics["reward"] == 0.5


def test_a_group_that_is_given_up_or_refused_ends_while_the_others_play_on(trainer):
    refused = played(chat())
    refused[-2][1]["episodes"][0]["reward"] = {"a": [1, 2, 3]}
    assert len(trainer.send([*played(chat(), kept=0), *refused, *played(chat())[:-2]])) == 1
    reasons = trainer.run.episodes.order_by("id").values_list("stop_reason", flat=True)
    assert list(reasons) == ["interrupted", "interrupted", ""]


def test_a_resume_supersedes_and_ends_the_episodes_that_were_being_played(api, trainer):
    early, late = played(chat(), step=1), played(chat("ada"), step=2)
    trainer.send(early)
    trainer.send(late[:2])
    (resumed := Trainer(api, trainer.id)).send(played(chat(), step=2)[:-2], resumed_from=1)
    trainer.send([*late[2:-2], *played(chat(), step=3)[:-2]], ending="failed")
    rows = resumed.run.episodes.order_by("id").values_list("step", "stop_reason", "superseded")
    assert list(rows) == [
        (1, "completed", False),
        (2, "interrupted", True),
        (2, "", False),
        (3, "interrupted", True),
    ]
    assert resumed.run.episode_count == 2


def test_bad_turns_are_refused_alone(api, trainer):
    (other := Trainer(api)).send(theirs := played(chat())[:1])
    group, said = {"id": str(uuid4()), "step": 1}, [{"role": "user", "content": "Hi"}]
    bad = [{"position": -1}, {"first_turn": 2}, {"messages": [3]}, {}]
    problems = trainer.send(
        [*(("turns", {"group": group, "position": 0, "messages": said} | one) for one in bad), *theirs]
    )
    causes = ["position", "must begin with the assistant's", "has no role", "another run's"]
    assert [cause in problem for cause, problem in zip(causes, problems, strict=True)] == [True] * 4
    assert (trainer.run.episodes.count(), other.run.episodes.count()) == (1, 1)


def test_the_server_masks_turns_and_what_replaces_them(trainer):
    items = played([{"role": "system", "content": "Hi"}, {"role": "user", "content": KEY}, *chat(KEY)[1:]])
    items[-2][1]["episodes"][0]["metadata"] = {"note": KEY}
    for item in items:
        trainer.send([item])
    # A cast reads past the fields, which mask again.
    columns = ("metadata", "opening__messages", "task__prompt", "tool_calls__arguments")
    for text in trainer.run.episodes.values_list(*(Cast(one, TextField()) for one in columns)).get():
        assert "[secret: huggingface token]" in text
        assert KEY not in text


def test_later_work_waits_for_a_client_that_is_behind_but_not_for_ever(trainer, monkeypatch):
    work = backlog.after_logging(set)
    trainer.send(played(chat())[-2:], logged=1)
    assert trainer.run.senders.get().behind_until < timezone.now()
    monkeypatch.setattr(backlog, "_BATCHES_AHEAD", 10**9)
    monkeypatch.setattr(backlog, "_LONGEST_HOLD_SECONDS", 3600)
    assert work() == set()
    trainer.send(played(chat())[-2:], logged=1000)
    assert work() == {trainer.id}
    monkeypatch.setattr(backlog, "PATIENCE_SECONDS", -1)
    assert work() == set()
