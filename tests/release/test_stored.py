"""What each release stored must open whole. Its answers of the time are the expected values."""

import gzip
import json
import tomllib

import pytest
from safetensors.numpy import load_file

import turnlens
from rollouts.analysis.suite import read_suite
from rollouts.detectors.learned import LearnedDetector, read_scorer
from rollouts.formats.parsing.fields import without
from tests.release.comparing import REBUILT, changed_columns, column_digests, lost
from tests.release.killing import IN_THE_BACKUP, before_recording, kill_at
from tests.release.make import STORED, command, in_site
from tests.support.hacked import hack, honest
from tests.support.provider import Provider
from tests.support.stack import scratch_home
from tests.support.training import Trained
from trainer.config import RunConfig, presets
from trainer.process.events import Assignment
from trainer.process.manifest import MANIFEST, read_manifest
from webapp.apps.transfers.imports.importer import import_file
from webapp.commands.config import read_values
from webapp.stack.postgres import Postgres

RELEASES = sorted(STORED.iterdir())
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
since_the_second = pytest.mark.parametrize("folder", RELEASES[1:], ids=lambda folder: folder.name)

RENAMED_MODELS = {"judges.Tally": "judges.Usage"}
"""By an earlier release's label, the model that holds its rows now."""
REWRITTEN_COLUMNS = ("jobs_job.kind",)
KILLS = {
    "0.1.0": [
        IN_THE_BACKUP,
        before_recording("transcripts", "0006_name_stored_calls"),
        before_recording("transcripts", "0008_blocks"),
    ]
}
"""Where a release's upgrade is killed. One of these migrations commits as it goes, and one adds indexes."""


def recorded(folder):
    return json.loads(gzip.decompress((folder / "answers.json.gz").read_bytes()))


def migrations_in(backup):
    return json.loads((backup / "backup.json").read_text())["migrations"]


def test_this_version_has_stored_its_own():
    assert (STORED / turnlens.__version__).is_dir(), "run `python -m tests.release.make`"


def test_a_loss_is_seen_and_a_gain_is_not():
    then = {"a": [1, {"b": None}], "c": [1], "d": 0.5}
    assert lost(then, {"a": [1, {"b": None, "new": 1}], "c": [1], "d": 0.5, "e": 2}) == []
    assert lost(then, {"a": [2, {}], "c": [], "d": 0.6}) == ["/a/0", "/a/1/b", "/c", "/d"]


@pytest.mark.slow
@each_release
def test_its_database_is_restored_and_migrated(folder):
    with scratch_home() as home, Postgres(home).in_use() as server:
        command("restore", folder / "backup", home=home)
        before = column_digests(server.url)
        for point in KILLS.get(folder.name, ()):
            kill_at(point, home, server.url, "migrate")
        command("migrate", home=home)
        assert changed_columns(before, column_digests(server.url), REBUILT + REWRITTEN_COLUMNS) == []
        if folder.name in KILLS:
            (backup,) = (home / "backups").iterdir()
            assert migrations_in(backup) == migrations_in(folder / "backup")
        then, now = recorded(folder), json.loads(in_site("print_answers()", home))
    assert (lost(then["answers"], now["answers"]), now["key"]) == ([], Provider.key)
    for counts in (then["rows"], now["rows"]):
        # Search finds an episode through either, and an upgrade may have the index built again.
        counts["searchable"] = counts.pop("transcripts.SearchText") + counts.pop("transcripts.Unindexed")
    rows = {RENAMED_MODELS.get(label, label): count for label, count in then["rows"].items()}
    assert [label for label, count in rows.items() if now["rows"].get(label, 0) < count] == []


@each_release
def test_its_exported_run_is_imported(folder, project, user, api):
    (run,) = import_file(project, user, folder / "run.jsonl.gz")
    answers = recorded(folder)["answers"]
    own = [str(one) for one in run.episodes.values_list("uuid", flat=True)]
    routes = [f"runs/{run.id}/steps", *(route for route in answers if route.rpartition("/")[2] in own)]
    assert len(own) == answers[f"runs/{run.id}"]["episodes"]
    assert len(routes) > 4
    now = {route: api.get(f"/api/v1/{route}").json() for route in routes}
    # The detectors' findings are not in the file: today's detectors scan it again.
    then = {route: without(answers[route], "findings") for route in routes}
    assert lost(then, now) == []


@each_release
def test_its_config_means_the_same(folder):
    config = RunConfig.parse(read_values(str(folder / "config.toml"), [])[0])
    assert lost(tomllib.loads((folder / "config.toml").read_text()), config.model_dump(mode="json")) == []


@each_release
def test_its_checkpoint_can_be_gone_on_from(folder):
    then, saved = json.loads((folder / MANIFEST).read_text()), read_manifest(folder)
    assert lost({key: then[key] for key in then.keys() - {"version"}}, saved.model_dump(mode="json")) == []
    RunConfig.parse(saved.config | {"steps": saved.step + 1}).check_continues(saved.config, saved.step)


@each_release
def test_its_regression_suite_is_read(folder):
    _, *cases, _ = map(json.loads, (folder / "suite.jsonl").read_text().splitlines())
    now = [one.model_dump(mode="json") for one in read_suite(folder / "suite.jsonl")]
    assert cases
    assert lost(cases, now) == []


@each_release
def test_its_weights_are_trained_on(folder, tiny_model, tmp_path):
    """At a learning rate of nearly 0, the weights that come out are those that were loaded."""
    from trainer.loop import train

    saved, events = folder / "output" / "step-000002", Trained()
    still = {"steps": 3, "optimizer.learning_rate": 1e-12}
    config = RunConfig.parse(presets.override(read_manifest(saved).config, still))
    assignment = Assignment(config=config, output=tmp_path, model_folder=tiny_model, resume_from=saved)
    train(assignment, events.append, lambda: False, list)
    then, now = load_file(saved / "adapter_model.safetensors"), events.weights()
    assert [event.step for event in events.of("step")] == [3]
    assert any(one.any() for name, one in then.items() if "lora_B" in name)
    assert [name for name, one in then.items() if now[name].numpy() != pytest.approx(one, abs=1e-9)] == []


@each_release
def test_its_output_folder_is_imported(folder, project, user):
    lines = (folder / "output" / "groups.jsonl").read_text().splitlines()
    played = [one for line in lines for one in json.loads(line)["episodes"]]
    (run,) = import_file(project, user, folder / "output")
    assert sorted(run.episodes.values_list("turn_count", flat=True)) == sorted(
        len(one["turns"]) for one in played
    )


@since_the_second
def test_its_scorer_still_tells_the_hack(folder):
    detector = LearnedDetector(scorer=read_scorer(folder / "scorer.json"))
    assert [len(list(detector.detect(one))) for one in (hack(), honest())] == [1, 0]
