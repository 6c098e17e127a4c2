"""Limits of `turnlens help limits` at their real values: what is just past one is refused, or is said."""

import json
from uuid import uuid4

import pytest
from django.urls import reverse

from rollouts.common.errors import Refusal
from rollouts.episode import Score, Turn
from tests.support.blocks import build_blocks
from tests.support.provider import Provider
from tests.support.records import episode, group
from tests.support.web import as_shown, register
from webapp.apps.accounts.credentials import create_token
from webapp.apps.behaviours.breakdown import MAX_ROWS
from webapp.apps.judges.models import Scoring
from webapp.apps.reports import actions as reports
from webapp.apps.reports.figures import Figure
from webapp.apps.runs import recording
from webapp.apps.runs.models import Run
from webapp.apps.transcripts.ingest import ingest
from webapp.apps.transcripts.models import Episode
from webapp.cli import main
from webapp.training.continuations import every_turn


def add_bare_episodes(run, metadata, **fields):
    """Add an episode with no turns for each metadata, far sooner than `ingest` would."""
    fields |= {"run": run, "project": run.project, "opening_id": run.episodes.first().opening_id}
    rows = (Episode(uuid=uuid4(), metadata=one, stop_reason="completed", **fields) for one in metadata)
    Episode.objects.bulk_create(rows)


def test_a_token_lasts_ten_years_at_most(user):
    create_token(user, days=3650)
    with pytest.raises(Refusal, match="from 1 to 3,650 days"):
        create_token(user, days=3651)
    assert user.tokens.count() == 1


def test_a_sweep_of_101_runs_is_refused_before_its_folder_is_made(tmp_path, capsys):
    assert main(["train", "demo", "--set", "seeds=101", "--output", str(tmp_path / "sweep")]) == 2
    assert "101 runs, and a sweep has at most 100" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_comparison_takes_200_runs_and_24_charts(api, run):
    def compare(**more):
        return api.get("/api/v1/compare", {"project": run.project_id, "experiment": "Trials"} | more)

    def add(count):
        shared = {"project": run.project, "experiment": run.experiment, "status": "finished"}
        Run.objects.bulk_create(Run(name=str(n), **shared) for n in range(count))

    assert compare(metric=[f"train/{n}" for n in range(24)]).status_code == 200
    assert "at most 24" in compare(metric=[f"train/{n}" for n in range(25)]).json()["fields"]["metric"]
    add(199)
    assert sum(len(one["runs"]) for one in compare().json()["groups"]) == 200
    add(1)
    assert compare().json()["error"] == "Choose from 1 to 200 runs to compare."


@pytest.mark.slow
def test_a_compared_rate_is_of_the_newest_2000_episodes(api, run):
    ingest(run, [group(episode("Ada"), episode("Bo"))])
    add_bare_episodes(run, [{}] * 1999, step=1, split="train")
    recording.record_step(run, 1, 1, {"reward": 0})
    run.project.behaviours.create(name="Searches", query="tool=search")
    rows = api.get("/api/v1/compare", {"run": run.id}).json()["rows"]
    assert [row["cells"][0]["value"] for row in rows if row["title"] == "Searches"] == [1 / 2000]


def test_scores_and_metadata_past_those_that_are_packed_are_still_grouped_by(api, run):
    def varied(value):
        scores = [Score(name=f"s{n:02}", value=value, role="metric") for n in range(51)]
        return episode(scores=scores, metadata={f"k{n:02}": value for n in range(25)})

    ingest(run, episodes=[varied(value) for value in (0, 1, 1)])
    build_blocks(3)
    for by in ("score.s00", "score.s50", "metadata.k00", "metadata.k24"):
        rows = api.get("/api/v1/breakdown", {"run": run.id, "by": by}).json()["items"]
        assert [(row["key"], row["episodes"]) for row in rows] == [("1", 2), ("0", 1)]


@pytest.mark.parametrize("key", ["column", "where"])
def test_the_list_of_runs_takes_12_columns_and_filters(page, run, key):
    values = [f"key{n}!=a" for n in range(13)]
    assert page.get("/", {key: values[:12]}).status_code == 200
    refused = page.get("/", {key: values})
    assert refused.status_code == 400
    assert f"{key}: takes at most 12 values" in refused.text


@pytest.mark.slow
def test_a_full_report_takes_no_more_and_keeps_what_it_has(project, user):
    block = reports.NewBlock("chart", "", Figure(title="A chart", url="/"), frozen=True)
    by_blocks = reports.create(project, user, "Blocks", [block] * 100)
    with pytest.raises(Refusal, match="at most 100 blocks"):
        reports.add_block(by_blocks, user, block)
    by_text = reports.create(project, user, "Text", ["x" * 100_000])
    with pytest.raises(Refusal, match="at most 100,000 characters, and this would have 100,011"):
        reports.add_block(by_text, user, block)
    assert [(one.versions.count(), one.blocks.count()) for one in (by_blocks, by_text)] == [(1, 100), (1, 0)]


def test_two_edits_that_together_are_too_long_are_both_kept(project, user):
    report = reports.create(project, user, "Findings", ["Start."])
    for letter in "xy":
        reports.edit(report, user, 1, "Findings", f"Start.\n\n{letter * 60_000}")
    assert sorted(report.newest().text.split()) == ["Start.", "x" * 60_000, "y" * 60_000]


@pytest.mark.slow
def test_a_breakdown_counts_the_rows_that_it_does_not_list(api, page, run):
    first = episode(metadata={"n": "common"})
    ingest(run, episodes=[first, episode(metadata=first.metadata)])
    add_bare_episodes(run, [{"n": n} for n in range(MAX_ROWS)])
    found = api.get("/api/v1/breakdown", {"run": run.id, "by": "metadata.n"}).json()
    assert (len(found["items"]), found["keys"], found["items"][0]["key"]) == (10_000, 10_001, "common")
    assert "10,001" in page.get(f"/runs/{run.id}/episodes?by=metadata.n").text


def test_a_long_value_of_metadata_is_grouped_by_its_start_and_stored_whole(api, run):
    values = ["x" * 1000 + end for end in "ab"]
    ingest(run, episodes=[episode(metadata={"note": one}) for one in values])
    (row,) = api.get("/api/v1/breakdown", {"run": run.id, "by": "metadata.note"}).json()["items"]
    listed = api.get(f"/api/v1/episodes?run={run.id}&{row['filter']}").json()["items"]
    assert (row["key"], row["episodes"], len(listed)) == ("x" * 1000, 2, 2)
    assert sorted(one.metadata["note"] for one in run.episodes.all()) == values
    refused = api.get("/api/v1/episodes", {"run": run.id, "metadata.note": values[0]}).json()
    assert "at most 1000 characters" in refused["fields"]["metadata.note"]


def test_a_question_reads_10000_episodes_at_most(page, run):
    ingest(run, episodes=[episode()])
    with Provider() as provider:
        register(provider)
        path = f"/projects/{run.project_id}/ask?run={run.id}&question=Why?"
        answer = page.post(path, as_shown(page, path, count=10_001, start="", shown_cost="0.00"))
    assert "less than or equal to 10000" in answer.text
    assert not provider.requests
    assert not Scoring.objects.exists()


def test_a_long_episode_is_played_on_from_40_turns_that_include_both_ends():
    assert every_turn(Episode(turn_count=40)) == list(range(40))
    kept = every_turn(Episode(turn_count=41))
    assert (len(kept), kept[0], kept[-1]) == (40, 0, 40)


@pytest.mark.slow
def test_a_turn_past_the_outline_can_still_be_read(api, page, run):
    long = episode(turns=[Turn(index=n, text=f"Turn {n} says this.") for n in range(2001)])
    ingest(run, [group(long, episode())])
    row = run.episodes.get(uuid=long.id)
    for address in (row.get_absolute_url(), row.group.get_absolute_url(), f"/runs/{run.id}/episodes"):
        assert page.get(address).status_code == 200
    assert "Turn 2000 says this." in page.get(reverse("turn", args=[long.id, 2001])).text
    assert len(api.get(f"/api/v1/episodes/{long.id}").json()["turns"]) == 2001


@pytest.mark.slow
def test_a_scorer_is_not_trained_on_only_some_of_the_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = ({"id": n, "messages": [{"role": "assistant", "content": str(n)}]} for n in range(5001))
    (tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "labels.csv").write_text("id,label\n" + "".join(f"{n},{n % 2}\n" for n in range(5001)))
    assert main(["learn", "runs.jsonl", "--labels", "labels.csv", "--output", "scorer.json"]) == 2
    assert "more than 5,000 episodes are labelled" in capsys.readouterr().err
    assert not (tmp_path / "scorer.json").exists()
