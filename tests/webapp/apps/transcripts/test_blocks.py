"""Blocks must never change an answer. Their answers are held against the database's, and against Python's."""

import random
import threading
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.db import connection, transaction

from rollouts.episode import Score
from tests.support.blocks import build_blocks
from tests.support.records import episode, group
from tests.support.rows import make_member, make_project, make_run
from webapp.apps.accounts.access import visible
from webapp.apps.behaviours.breakdown import Breakdown
from webapp.apps.review.filters import checked_filter
from webapp.apps.runs.actions import delete
from webapp.apps.transcripts import actions, blocks, ordering, search
from webapp.apps.transcripts.ingest import ingest
from webapp.apps.transcripts.models import Block, BlockColumn, Change, Episode, SearchText

FILTERS = [
    {},
    {"step_from": 2, "step_to": 4, "superseded": "on"},
    {"reward_min": 1, "split": "train"},
    {"score": "big", "score_max": 1e99},
    {"tool": "open", "tool_errors": "yes"},
    {"tool": "open", "tool_errors": "no"},
    {"tool": "search", "command": "open"},
    {"tool_errors": "no", "also": "metadata.level=é"},
    {"lacks": "command"},
    {"lacks": "score.big", "task": "B"},
]


def played(rng):
    one = episode(*"abc"[: rng.randrange(4)], success=rng.randrange(2), metadata={"level": rng.choice("aé")})
    for call in one.tool_calls:
        call.name, call.error = rng.choice(["open", "search", ""]), rng.random() < 0.4
    one.scores += [Score(name="big", value=rng.choice([1e99, 2e99, -0.1]), role="audit")] * rng.randrange(2)
    one.scores = one.scores * (rng.random() < 0.8)
    return one


def fill(*runs):
    rng = random.Random(0)
    for step in range(6):
        for run in runs:
            ingest(
                run,
                [group(*(played(rng) for _ in range(3)), key=rng.choice("aBé"), step=step)],
                [played(rng)],
            )


def by_reward(scope):
    return checked_filter({"sort": "reward"}).ids(scope, 99)


def sorted_in_python(scope):
    rows = [one for one in scope.all() if not one.superseded]
    return [one.id for one in sorted(rows, key=lambda one: (one.reward is not None, one.reward, one.id))][
        ::-1
    ]


@pytest.mark.slow
def test_lists_and_breakdowns_are_the_same_with_blocks_as_without(project, run, monkeypatch):
    monkeypatch.setattr(ordering, "_SPARE", 0)
    fill(run, make_run(project))
    actions.supersede(run, 4)
    starts, scope = [None, *project.episodes.order_by("id")[5::9]], project.episodes.all()
    sorts = ["", "reward", "task", "tool", "step", "advantage", "turns"]

    def answers():
        found = []
        for n, query in enumerate(FILTERS):
            for m, start in enumerate(starts):
                form = checked_filter(query | {"sort": sorts[(n + m) % 7], "order": ["", "asc"][m % 2]})
                found += [form.ids(scope, 4, start, backwards=back) for back in (False, True)]
            rows, _ = Breakdown(scope, checked_filter(query), ["tool", "task", "reward"][n % 3]).rows()
            found.append({row.key: (row.episodes, row.calls, row.errors) for row in rows})
        return found

    expected = answers()
    build_blocks(5)
    assert Block.objects.count() == 10
    assert answers() == expected
    run.episodes.filter(step=2).update(stands_for=1)
    assert answers() == expected


def test_a_list_and_a_breakdown_read_no_rows_that_blocks_hold(project, run, user, django_assert_num_queries):
    fill(run)
    build_blocks(5)
    for scope in (run.episodes.all(), project.episodes.all(), visible(Episode.objects.all(), user)):
        breakdown = Breakdown(scope, checked_filter({"score": "success", "score_min": 1}), "metadata.level")
        with django_assert_num_queries(1):  # for the blocks' bounds. Their columns go past Django.
            assert breakdown.rows()[1] == 2
        assert blocks.Blocks(checked_filter({}).selection(scope), ["score.unheard of"]).gaps is None


def test_no_write_leaves_a_block_in_use_that_it_outdates(project, run):
    fill(run, other := make_run(project))
    writes = [
        lambda: ingest(run, episodes=[episode(success=7)]),
        lambda: run.episodes.filter(step=1).update(reward=9),
        lambda: run.episodes.filter(step=1).delete(),
        lambda: actions.move_groups(run.groups.filter(step=3), run, other),
        lambda: actions.supersede(other, 5),
        lambda: run.episodes.all().delete(),
    ]
    for write in writes:
        build_blocks(5)
        write()
        for scope in (run.episodes.all(), other.episodes.all()):
            assert by_reward(scope) == sorted_in_python(scope)
            rows, _ = Breakdown(scope, checked_filter({}), "split").rows()
            assert sum(row.episodes for row in rows) == scope.filter(superseded=False).count()


def test_a_scope_that_leaves_episodes_out_is_kept_to(run):
    fill(run)
    build_blocks(5)
    scope = run.episodes.exclude(id__in=by_reward(run.episodes.all())[:3])
    assert by_reward(scope) == sorted_in_python(scope)
    assert sum(row.episodes for row in Breakdown(scope, checked_filter({}), "split").rows()[0]) == 21


def test_a_block_that_is_replaced_while_it_is_read_is_read_from_its_rows(run, monkeypatch):
    fill(run)
    build_blocks(5)
    BlockColumn.objects.filter(block__in=Block.objects.order_by("id")[1:3]).delete()
    assert by_reward(run.episodes.all()) == sorted_in_python(run.episodes.all())


def test_a_replaced_block_of_which_other_columns_are_cached_is_read_from_its_rows(run):
    fill(run)
    build_blocks(5)
    checked_filter({"sort": "step"}).ids(run.episodes.all(), 999)
    BlockColumn.objects.filter(block__in=Block.objects.order_by("id")[1:3]).delete()
    assert by_reward(run.episodes.all()) == sorted_in_python(run.episodes.all())


def test_scores_past_the_most_that_a_block_holds_are_read_from_the_rows(run, monkeypatch):
    monkeypatch.setattr(blocks, "MOST_SCORES", 1)
    fill(run)
    build_blocks(5)
    expected = run.episodes.filter(scores__name="big", scores__value=2e99).order_by("-id")
    found = checked_filter({"score": "big", "score_min": 2e99}).ids(run.episodes.all(), 99)
    assert found
    assert found == [one.id for one in expected]


def test_a_growing_runs_end_waits_and_a_deleted_runs_blocks_go(run, user, monkeypatch):
    fill(run)
    assert not blocks.build_next()
    Change.objects.update(created_at="2020-01-01T00:00Z")
    assert blocks.build_next()
    assert (Block.objects.count(), Change.objects.count()) == (0, 1)
    build_blocks(5)
    delete(run, user)
    build_blocks(5)
    assert (Block.objects.count(), BlockColumn.objects.count(), Change.objects.count()) == (0, 0, 0)


@pytest.mark.slow
def test_a_write_that_commits_after_a_block_was_built_outdates_it(committing):
    run, written, built = make_run(project := make_project()), threading.Event(), threading.Event()
    make_member(project)
    fill(run)

    def write():
        with transaction.atomic():
            run.episodes.filter(step=0).update(reward=9)
            written.set()
            built.wait(60)
        connection.close()

    (writer := threading.Thread(target=write)).start()
    assert written.wait(60)
    build_blocks(5)
    built.set()
    writer.join()
    assert by_reward(run.episodes.all())[:3] == [
        one.id for one in run.episodes.filter(step=0).order_by("-id")
    ]


@pytest.mark.parametrize("few", [0, 5000])
def test_every_part_of_a_text_is_found_through_its_phrases(run, monkeypatch, few):
    monkeypatch.setattr(search, "_SAMPLE", 1)
    monkeypatch.setattr(search, "_FEW_WITH_PHRASES", few)
    text = "It is  the ÉTÉ of\na bathe, 東 京 values is"
    ingest(run, episodes=[wanted := episode("x", result=text), episode("other")])
    search.index_some()
    key, ordered, rng = run.episodes.get(uuid=wanted.id).id, run.episodes.order_by("-id"), random.Random(0)
    for start, end in rng.sample([(a, b) for a in range(len(text)) for b in range(a + 4, len(text) + 1)], 80):
        assert key in search.matching_ids(ordered, text[start:end], 9), text[start:end]


def test_the_phrases_migration_goes_on_where_it_was_stopped(run, monkeypatch, capsys):
    migration = import_module("webapp.apps.transcripts.migrations.0010_index_phrases")
    ingest(run, episodes=[episode(f"this is number {n}") for n in range(5)])
    search.index_some()
    expected = {one.pk: (one.text, sorted(one.phrases)) for one in SearchText.objects.all()}
    with connection.cursor() as cursor:
        cursor.execute("CREATE TABLE transcripts_oldsearchtext AS SELECT * FROM transcripts_searchtext")
    SearchText.objects.all().delete()

    def stop(message, **_):
        raise KeyboardInterrupt(message)

    for name, value in {"_BATCH": 2, "_FIRST_REPORT_SECONDS": 0, "print": stop}.items():
        monkeypatch.setattr(migration, name, value, raising=False)
    for left in (5, 3):
        with pytest.raises(KeyboardInterrupt, match=f"of {left} episodes: about 0 min left"):
            migration.move_texts(None, SimpleNamespace(connection=connection))
    for _ in range(2):  # as if it were stopped once more, just before it was recorded
        migration.move_texts(None, SimpleNamespace(connection=connection))
    assert {one.pk: (one.text, sorted(one.phrases)) for one in SearchText.objects.all()} == expected
