import io
import json
import tarfile
import tracemalloc

import pyarrow.parquet as pq
import pytest

from tests.support.branched import branched
from tests.support.chats import chat
from tests.support.records import episode, group
from tests.support.rows import make_member, make_project, run_folder
from tests.support.web import bytes_of
from webapp.apps.transcripts.ingest import ingest
from webapp.apps.transcripts.records import unpack_tokens
from webapp.apps.transfers import downloads, tables
from webapp.apps.transfers.imports.importer import import_file
from webapp.apps.transfers.run_file.export import export_run

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def episodes(run, monkeypatch):
    monkeypatch.setattr(downloads, "_IDS_AT_ONCE", 2)
    monkeypatch.setattr(tables, "_ROW_GROUP_BYTES", 3000)
    played = [episode("ada"), episode("a", "b", success=0), episode(answer="a\u2028b"), episode(success=0)]
    ingest(run, [group(*played)], [episode(stop_reason=None)])


def exported(api, run, query):
    return bytes_of(api.get(f"/api/v1/episodes/export?run={run.id}&{query}"))


def lines(data):
    return [json.loads(line) for line in data.decode().splitlines()]


def test_jsonl_follows_the_filter_and_its_order(api, page, run):
    query = "reward_min=0.1&sort=reward"
    rows = lines(exported(api, run, query))
    assert [(row["reward"], row["call_count"]) for row in rows] == [(1.2, 1), (1, 0), (0.4, 2)]
    assert [score["name"] for score in rows[0]["scores"]] == ["tool_call", "exact_match", "success"]
    assert lines(bytes_of(page.get(f"/runs/{run.id}/episodes.jsonl?{query}"))) == rows


def test_parquet_holds_the_same_rows(api, run):
    rows = pq.read_table(io.BytesIO(exported(api, run, "format=parquet"))).to_pylist()
    nested = ("messages", "tools", "scores", "advantages", "findings", "grading", "metadata")
    assert [row | {key: json.loads(row[key]) for key in nested} for row in rows] == lines(
        exported(api, run, "")
    )
    assert len(rows) == 4
    assert pq.read_table(io.BytesIO(exported(api, run, "format=parquet&q=absent"))).num_rows == 0


@pytest.mark.parametrize("format", tables.WRITERS)
def test_a_download_holds_only_a_small_part_of_a_run_at_a_time(run, format):
    ingest(run, episodes=[episode(*"abcde", result="é line\n" * 10_000) for _ in range(60)])  # 24 MB
    ids = list(run.episodes.values_list("id", flat=True))
    list(tables.WRITERS[format].write(tables.episodes_in(ids[:1])))  # so that imports are not counted
    tracemalloc.start()
    try:
        assert sum(map(len, tables.WRITERS[format].write(tables.episodes_in(ids))))
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_pages_chat_download_has_held_out_episodes_only_if_the_list_has_no_others(api, page, run):
    ingest(run, [group(episode(answer="Quito"), split="eval", key="bo")])

    def chats(query):
        return bytes_of(page.get(f"/runs/{run.id}/episodes.chat?{query}"))

    assert (len(lines(chats(""))), len(lines(chats("split=eval")))) == (4, 1)
    assert b"Quito" not in chats("")
    assert len(lines(exported(api, run, "format=chat"))) == 5  # as programs were promised


def test_chat_has_only_messages_whose_results_answer_their_calls(api, run):
    (row,) = lines(exported(api, run, "format=chat&reward_min=1.1"))
    call, result = row["messages"][2]["tool_calls"][0], row["messages"][3]
    assert list(row) == ["messages"]
    assert [one["role"] for one in row["messages"]] == ["system", *(one["role"] for one in chat("ada"))]
    assert (call["function"], result["tool_call_id"]) == ({"name": "search", "arguments": "ada"}, call["id"])


def test_jsonl_imports_again_with_its_groups(api, run, tmp_path):
    (tmp_path / "episodes.jsonl").write_bytes(exported(api, run, "order=asc"))
    elsewhere = make_project("Elsewhere")
    (copy,) = import_file(elsewhere, make_member(elsewhere), tmp_path / "episodes.jsonl")
    columns = ("step", "task__key", "reward", "advantage", "turn_count", "call_count")
    assert (
        list(copy.episodes.order_by("id").values_list(*columns))
        == list(run.episodes.order_by("id").values_list(*columns))[:4]
    )
    assert copy.groups.count() == 1


def test_a_misspelt_filter_is_refused(api, run):
    assert api.get(f"/api/v1/episodes/export?run={run.id}&reward=1").json()["fields"] == {
        "reward": "unknown key"
    }


@pytest.mark.parametrize(
    ("query", "optimizer"), [("", {}), ("?resumable=true", {"optimizer.safetensors": b"o"})]
)
def test_a_checkpoint_downloads_as_a_tar(api, run, query, optimizer):
    files = {"adapter_model.safetensors": bytes(range(256)) * 5000, "empty": b""}
    (folder := run_folder(run.id) / "step-2").mkdir(parents=True)
    for name, data in (files | {"optimizer.safetensors": b"o"}).items():
        (folder / name).write_bytes(data)
    run.checkpoints.create(step=2, path="step-2")
    data = bytes_of(api.get(f"/api/v1/runs/{run.id}/checkpoints/2{query}"))
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        found = {one.name.removeprefix("a-run-step-2/"): archive.extractfile(one).read() for one in archive}
    assert found == files | optimizer


@pytest.mark.parametrize("format", ["jsonl", "parquet", "run"])
def test_branches_come_back_from_a_download(api, run, user, tmp_path, format):
    ingest(run, episodes=[sent := branched(stop_reason="time_limit")])
    data = b"".join(export_run(run)) if format == "run" else exported(api, run, f"format={format}&q=helper")
    (tmp_path / "file").write_bytes(data)
    [copy] = import_file(make_project("Elsewhere"), user, tmp_path / "file")
    row = copy.episodes.get(stop_reason="time_limit")
    assert row.turn_records() == sent.turns
    if format == "run":
        assert unpack_tokens(row.token_arrays) == sent.tokens


def test_a_chat_download_has_a_line_for_each_conversation(api, run):
    ingest(run, episodes=[branched()])
    chats = lines(exported(api, run, "format=chat&q=helper"))
    assert [chat["messages"][-1]["content"] for chat in chats] == ["Um", "It is.", "Lima: Peru.", "Lima"]
