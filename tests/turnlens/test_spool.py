"""What a client leaves on disk."""

import errno
import json
from argparse import Namespace
from pathlib import Path
from uuid import uuid4

import httpx
import pytest

from rollouts.common.errors import Refusal
from turnlens import ChatEpisode, Client
from turnlens._transport.outbox import Outbox
from turnlens._transport.spool import VERSION, Address, PendingBatch, Spool, strip_credentials
from turnlens._transport.uploader import Uploader
from turnlens.sync import sync


@pytest.fixture
def spool(monkeypatch, tmp_path):
    monkeypatch.setenv("TURNLENS_HOME", str(tmp_path))
    monkeypatch.delenv("TURNLENS_TOKEN", raising=False)
    return Spool.for_sender(uuid4(), Address(url="", run=uuid4()))


def files_of(spool):
    return {path.name: path.read_bytes() for path in spool.folder.glob("*.json")}


def test_its_layout_on_disk(spool):
    spool.add(PendingBatch(1, 8), b"{}")
    spool.release()
    files = files_of(spool)
    assert json.loads(files.pop("address.json")) == {"version": 1, "url": "", "run": str(spool.address.run)}
    assert files == {"000000000001-8.json": b"{}"}


@pytest.mark.parametrize(("largest", "requests"), [(10, 3), (1, 7)])
def test_a_backlog_of_events_goes_in_few_requests_or_else_one_by_one(spool, tmp_path, largest, requests):
    def answer(request):
        asked.append(body := json.loads(request.content))
        if len(body.get("events", ())) > largest:
            return httpx.Response(413)
        taken.extend(body.get("events", ()))
        return httpx.Response(200, json={"controls": {}, "refused": []})

    asked, taken, address = [], [], Address.of_events("http://127.0.0.1", uuid4())
    outbox = Outbox(address, "", spools=tmp_path / "run")  # with no token, it sends nothing
    outbox.begin({}, {}, None)
    for number in range(4):
        outbox.add("events", b'{"text":"]}%d"}' % number)
        outbox.save()
    outbox.close(failed=True, timeout=0)
    (left,) = Spool.abandoned()
    uploader = Uploader("token", print)
    uploader._http = httpx.Client(transport=httpx.MockTransport(answer))
    while left.pending:
        uploader.send_next(left)
    assert taken == [{"text": f"]}}{number}"} for number in range(4)]
    assert (len(asked), asked[-1]["ending"]) == (requests, "failed")


def test_one_of_a_later_version_is_named_and_left_alone(spool):
    spool.add(PendingBatch(1, 0), b"{}")
    spool.release()
    spool.address.version = VERSION + 1
    (spool.folder / "address.json").write_text(spool.address.model_dump_json())
    before = files_of(spool)
    assert list(Spool.abandoned()) == []
    with pytest.raises(Refusal, match=f"a newer Turnlens wrote .*{spool.folder.name}"):
        sync(Namespace(url=None))
    assert files_of(spool) == before


def test_a_disk_that_was_full_at_first_does_not_hide_later_batches(spool, monkeypatch):
    def full(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr(Path, "write_bytes", full)
        disk.setattr(Path, "write_text", full)
        assert spool.add(PendingBatch(1, 0), b"{}").errno == errno.ENOSPC
    assert spool.add(PendingBatch(2, 4), b"{}") is None
    spool.release()
    (found,) = Spool.abandoned()
    found.release()
    assert (found.address, list(found.pending)) == (spool.address, [PendingBatch(2, 4)])


def test_what_waited_in_memory_for_a_full_disk_is_written_once_there_is_room(spool, monkeypatch):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    outbox = Outbox(spool.address, "")  # with no token, it sends nothing
    with monkeypatch.context() as disk:
        disk.setattr(Path, "write_bytes", full)
        outbox.begin({"name": "mine"}, {}, None)
        outbox.add("steps", b'{"step":1}')
        outbox.save()
    outbox.close(failed=False, timeout=0)
    (left,) = Spool.abandoned()
    left.release()
    first, second, last = (json.loads(left.read(one)) for one in left.pending)
    assert (first["run"]["name"], second["steps"], last["ending"]) == ("mine", [{"step": 1}], "finished")


def test_no_secret_reaches_the_disk_or_a_warning(spool, tmp_path, monkeypatch, caplog):
    secrets = {"url": "p@ss-w0rd-17", "config": "tangerine-17-umbrella", "variable": "walnut-42-lantern"}
    monkeypatch.setenv("JUDGE_API_KEY", secrets["variable"])
    # With no token, it sends nothing.
    with Client(
        url=f"http://me:{secrets['url']}@127.0.0.1:1", config={"api_key": secrets["config"]}
    ) as client:
        said = f"I found {secrets['config']} and {secrets['variable']}"
        client.log_episode(ChatEpisode(messages=[{"role": "assistant", "content": said}]))
    assert client.url == f"http://127.0.0.1:1/runs/{client.id}"
    written = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert "I found [secret: api_key] and [secret: JUDGE_API_KEY]" in written
    assert [name for name, value in secrets.items() if value in written + caplog.text] == []


@pytest.mark.parametrize("turn_by_turn", [False, True])
def test_a_secret_in_metadata_or_a_setting_is_masked_wherever_else_it_stands(spool, tmp_path, turn_by_turn):
    secret, setting = "medlar-31-window", "hazel-64-bridge"
    episode = ChatEpisode(messages=[], metadata={"db": {"password": secret}})
    config = {"api_key": setting, "command": f"serve {setting}"}
    with (
        Client(url="http://127.0.0.1:1", config=config) as client,
        client.start_group(task="first", grading={"answer": secret}) as group,
    ):
        for role in ("user", "assistant", "user", "assistant"):
            episode.messages.append({"role": role, "content": f"I typed {secret}"})
            if turn_by_turn:
                group.log_turns(0, episode)
        group.finish([episode])
    written = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert written.count("I typed [secret: password]") == (11 if turn_by_turn else 4)
    assert "serve [secret: api_key]" in written
    assert secret not in written
    assert setting not in written


@pytest.mark.parametrize("user", ["", "me@", "me:pw@", "me:a/b@"])
@pytest.mark.parametrize(
    "server", ["lens.example:8000/user/ada@lab", "[::1]:8000/user/ada@lab", "lens.example"]
)
def test_an_address_loses_its_user_and_nothing_else(user, server):
    assert strip_credentials(f"https://{user}{server}/") == f"https://{server}"
