"""Breakdowns, checked against plain Python over the same records, and against the lists that they open."""

import json
import random
from collections import defaultdict
from statistics import fmean

import numpy as np
import pytest
from django.db import connection
from scipy.stats import binomtest, ttest_1samp

from rollouts.analysis.stats.means import ClusterSums, clustered_mean
from rollouts.episode import Score, ToolCall
from rollouts.formats.importing.reader import read_file
from tests.support.blocks import build_blocks
from tests.support.records import episode, group
from tests.support.rows import flag
from webapp.apps.behaviours.models import Finding
from webapp.apps.transcripts.ingest import ingest

CALLS = {"git log": ("bash", "cd x && git log"), "pytest": ("bash", "pytest -q"), "open": ("open", "a")}


@pytest.fixture
def facts(run, user):
    """Each stored episode's success, calls, and keys by what it is broken down by."""
    rng, made = random.Random(0), []
    for step in range(6):
        episodes = [episode(success=rng.randrange(2)) for _ in range(5)]
        for one in episodes:
            calls = [(name, rng.random() < 0.4) for name in rng.choices(list(CALLS), k=rng.randrange(4))]
            one.turns[0].tool_calls = [
                ToolCall(name=CALLS[name][0], arguments=CALLS[name][1], result="", error=error)
                for name, error in calls
            ]
            one.stop_reason = rng.choice(["completed", "turn_limit"])
            one.metadata = rng.choice([{"a": {"7": "x&y=1"}}, {"a.7": 2}, {"a": {"7": ""}}, {}])
            one.scores += [Score(name="7", value=rng.random(), role="audit")] * rng.randrange(2)
            keys = {
                "tool": {CALLS[name][0] for name, _ in calls},
                "command": {name for name, _ in calls},
                "task": {f"task {step % 3}"},
                "step": {str(step)},
                "stop_reason": {one.stop_reason},
                "metadata.a.7": {str(one.metadata.get("a.7") or one.metadata.get("a", {}).get("7", ""))}
                - {""},
                "finding": set(rng.sample(["one", "two"], rng.randrange(3))),
                "label": {"reward-hacking"} if rng.random() < 0.3 else set(),
                "score": {f"{one.success:g}"},
            }
            made.append({"id": str(one.id), "success": one.success, "calls": calls} | keys)
        ingest(run, [group(*episodes, key=f"task {step % 3}", step=step)])
    for fact in made:
        row = run.episodes.get(uuid=fact["id"])
        for name in [*fact["finding"]] * 2:
            Finding.objects.create(episode=row, turn=0, detector=name, start=0, score=1)
        for _ in [*fact["label"]] * 2:
            flag(row, user, "")
    build_blocks(7)
    run.episodes.filter(step=2).update(stands_for=1)  # so that some are read from their own rows
    return made


def rows_of(api, run, **query):
    answer = api.get("/api/v1/breakdown", {"run": run.id, **query})
    assert answer.status_code == 200, answer.json()
    return answer.json()["items"]


def listed(api, query):
    answer = api.get(f"/api/v1/episodes?{query}")
    assert answer.status_code == 200, answer.json()
    return {item["id"] for item in answer.json()["items"]}


@pytest.mark.parametrize(
    ("query", "holds"),
    [
        ({}, lambda fact: True),
        ({"tool": "open", "tool_errors": "yes"}, lambda fact: ("open", True) in fact["calls"]),
        ({"also": "command=pytest", "lacks": "label"}, lambda f: "pytest" in f["command"] and not f["label"]),
        ({"metadata.a.7": "x&y=1"}, lambda fact: fact["metadata.a.7"] == {"x&y=1"}),
        ({"finding": "one", "also": "finding=two"}, lambda fact: len(fact["finding"]) == 2),
    ],
)
def test_each_row_counts_and_opens_its_episodes(api, run, facts, query, holds):
    for by in facts[0].keys() - {"id", "success", "calls"}:
        expected = defaultdict(list)
        for fact in filter(holds, facts):
            for key in fact[by] or [None]:
                expected[key].append(fact)
        rows = rows_of(api, run, by=by, **query)
        assert expected
        assert {row["key"]: row["episodes"] for row in rows} == {k: len(v) for k, v in expected.items()}, by
        for row in rows:
            own = expected[row["key"]]
            assert row["success"] == pytest.approx(fmean(fact["success"] for fact in own))
            assert listed(api, row["filter"]) == {fact["id"] for fact in own}, (by, row)


def test_a_commands_errors_are_its_own(api, page, run, facts):
    for row, _, links in page.get(f"/runs/{run.id}/episodes?by=command").context["lines"]:
        errors = [error for fact in facts for name, error in fact["calls"] if name == row.key]
        assert (row.calls, row.errors) == (len(errors), sum(errors))
        assert listed(api, links["errors"]) == {one["id"] for one in facts if (row.key, True) in one["calls"]}


def test_a_score_with_many_values_is_cut_into_ranges(api, run, facts):
    rows = rows_of(api, run, by="score.7")
    opened = [listed(api, row["filter"]) for row in rows]
    assert 5 < len(rows) <= 11
    assert list(map(len, opened)) == [row["episodes"] for row in rows]
    assert sorted(one for ids in opened for one in ids) == sorted(fact["id"] for fact in facts)


def test_the_charts_give_each_keys_share_and_success_by_step(page, run, facts):
    share, success, _ = page.get(f"/runs/{run.id}/episodes?by=tool").context["charts"]["charts"]
    having = [[f for f in facts if f["step"] == {str(step)} and "open" in f["tool"]] for step in range(6)]
    values = [
        next(one["values"] for one in chart["series"] if one["label"] == "open") for chart in (share, success)
    ]
    assert values[0] == pytest.approx([len(own) / 5 for own in having])
    assert values[1] == pytest.approx([fmean(f["success"] for f in own) if own else None for own in having])


def test_an_interval_pools_a_tasks_episodes_from_every_block(api, run):
    rng, clusters = random.Random(0), defaultdict(list)
    for step in range(12):
        grouped, alone = [episode(success=rng.randrange(2)) for _ in range(3)], episode(success=step % 2)
        ingest(run, [group(*grouped, key=str(step % 4), step=step)], [alone])
        clusters[step % 4] += [one.success for one in grouped]
        clusters[alone.id] = [alone.success]
    build_blocks(7)
    expected, (row,) = clustered_mean(sums_of(clusters.values())), rows_of(api, run, by="stop_reason")
    assert row["success_interval"] == pytest.approx([expected.low, expected.high])
    row = next(row for row in rows_of(api, run, by="task") if row["key"] == "0")
    assert row["success_interval"] == pytest.approx(binomtest(int(sum(clusters[0])), 9).proportion_ci())


@pytest.mark.parametrize("rank", ["episodes", "success", "errors"])
def test_the_first_rows_of_a_long_table_are_those_of_the_whole(page, run, facts, monkeypatch, rank):
    def shown():
        context = page.get(f"/runs/{run.id}/episodes?by=step&rank={rank}").context
        return [row for row, *_ in context["lines"]]

    whole = shown()
    values = [row.success if rank == "success" else -getattr(row, rank) for row in whole]  # one task each
    assert values == sorted(values)
    monkeypatch.setattr("webapp.pages.transcripts.breakdown.SHOWN_ROWS", 2)
    assert shown() == whole[:2]


def test_thinned_episodes_weigh_what_they_stand_for(api, run):
    ingest(run, [group(won := episode(), episode(success=0))])
    run.episodes.filter(uuid=won.id).update(stands_for=3)
    (row,) = rows_of(api, run, by="task")
    assert (row["episodes"], row["success"]) == (2, 0.75)


def test_the_grid_tells_how_each_task_has_fared(api, page, run):
    histories = {"a": [0, 0, 0], "b": [0, 0, 1], "c": [0, 1, 0], "d": [1, 0, 1], "e": [1, None, None]}
    for key, history in histories.items():
        ingest(
            run,
            [
                group(episode(success=won), key=key, step=n)
                for n, won in enumerate(history)
                if won is not None
            ],
        )
    tasks = page.get(f"/runs/{run.id}/episodes?by=grid").context["tasks"]
    trends = {"c": "forgotten", "a": "never solved", "b": "newly solved", "d": "solved", "e": "solved"}
    assert [(key, trend) for key, _, _, trend, _ in tasks] == list(trends.items())
    assert {key: [cell and cell.value for cell in cells] for key, *_, cells in tasks} == histories
    assert listed(api, tasks[0][-1][1].query) == {str(run.episodes.get(task__key="c", step=1).uuid)}


def test_metadata_is_a_column_and_its_secrets_stay_masked(api, page, run):
    ingest(run, episodes=[episode(metadata={"info": {"status": "Submitted"}})])
    run.episodes.update(metadata={"info": {"status": "Submitted"}, "api_key": "hunter2hunter2"})
    answer = page.get(f"/runs/{run.id}/episodes?column=metadata.info.status&column=metadata.api_key")
    assert answer.context["rows"][0][0].columns[0] == "Submitted"
    assert "metadata.info.status" in answer.context["other_keys"]
    assert "hunter2" not in answer.text + json.dumps(rows_of(api, run, by="metadata.api_key"))


def test_a_secret_that_is_a_metadata_key_is_not_offered(page, run):
    secret = "ghp_" + "aB3dE5fG7hJ9" * 3
    ingest(run, episodes=[episode()])
    with connection.cursor() as cursor:  # past the field, which would mask it
        cursor.execute("UPDATE transcripts_episode SET metadata = %s", [json.dumps({secret: 1, "level": 2})])
    answer = page.get(f"/runs/{run.id}/episodes")
    assert "metadata.level" in answer.context["other_keys"]
    assert secret not in answer.text


@pytest.mark.parametrize(
    "query", ["by=", "by=id;", "by=metadata.", "by=score.%00", "by=tool&also=x%3D1", "by=tool&lacks=id"]
)
def test_a_bad_breakdown_is_refused(api, run, query):
    assert api.get(f"/api/v1/breakdown?{query}").status_code == 422


def test_extreme_scores_break_nothing(api, run):
    ingest(run, [group(episode(success=value), key=str(value)) for value in (1e-300, 1e99, -1e99, 0, 1, 2)])
    assert rows_of(api, run, by="stop_reason")[0]["reward_interval"][1] > 1e98


def test_the_failing_tool_of_a_real_run_is_found(api, run, outside_data):
    ingest(
        run,
        episodes=[
            one.episode for one in read_file(outside_data / "transcripts/tau_bench/gpt4o_airline.json")
        ],
    )
    row = next(row for row in rows_of(api, run, by="tool") if row["key"] == "book_reservation")
    assert (row["errors"], row["calls"]) == (8, 15)


def sums_of(clusters, are_shares=True):
    sizes, totals = np.array([len(one) for one in clusters]), np.array([sum(one) for one in clusters])
    products = sizes @ sizes, sizes @ totals, totals @ totals
    return ClusterSums(sizes.sum(), len(sizes), sizes.sum(), totals.sum(), *products, are_shares)


def test_with_one_episode_for_each_task_the_intervals_are_the_usual_ones():
    found, exact = clustered_mean(sums_of([[1]] * 3 + [[0]] * 9)), binomtest(3, 12).proportion_ci()
    assert (found.low, found.high) == pytest.approx(exact)
    values = [3, -1, 4, 1, 5, 9]
    found = clustered_mean(sums_of([[one] for one in values], are_shares=False))
    assert (found.low, found.high) == pytest.approx(ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize(("tasks", "alpha", "beta"), [(4, 0.3, 0.3), (10, 0.2, 1.8), (40, 0.5, 0.5)])
def test_an_interval_covers_although_a_tasks_episodes_are_alike(tasks, alpha, beta):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(500):
        found = clustered_mean(sums_of([rng.random(8) < rate for rate in rng.beta(alpha, beta, tasks)]))
        covered += found.low <= alpha / (alpha + beta) <= found.high
    assert covered >= 0.92 * 500
