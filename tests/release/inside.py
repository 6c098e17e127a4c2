"""What `make.py` and `test_stored.py` do inside a site, through `turnlens django shell`."""

import json
import sys
from pathlib import Path

from django.apps import apps
from django.db.models import Value
from django.db.models.functions import Replace
from django.test import Client

from rollouts.common.home import home
from rollouts.detectors.learned import Scorer
from rollouts.detectors.traits import action_traits
from tests.support.branched import branched
from tests.support.hacked import hack, hacked_run, honest
from tests.support.reports import make_report, queries_of
from tests.support.review import make_queue, review_all
from tests.support.rows import flag, make_member, make_run
from tests.support.sweeps import make_sweep
from tests.support.web import bytes_of
from trainer.process.manifest import MANIFEST
from webapp.apps.accounts import invites
from webapp.apps.accounts.credentials import create_token
from webapp.apps.accounts.models import Role, User
from webapp.apps.comparisons.actions import save_view
from webapp.apps.jobs.models import LogLine, Worker
from webapp.apps.reports.actions import add_comment
from webapp.apps.reports.models import Report
from webapp.apps.review.annotations import reply
from webapp.apps.runs.checkpoints import key_of
from webapp.apps.runs.configs import as_toml
from webapp.apps.runs.models import Run
from webapp.apps.servers.actions import resolve
from webapp.apps.transcripts.actions import save_filter
from webapp.apps.transcripts.ingest import ingest
from webapp.apps.transfers.models import Provenance
from webapp.common.storage import storage

PASSING = {"sessions", "live", "accounts.CacheEntry", "jobs.Worker", "auth", "contenttypes"}
"""Apps and models whose rows nobody would miss."""


def work_as_a_team(run_id):
    trained = Run.objects.get(id=run_id)
    project, admin = trained.project, User.objects.get()
    reviewer, hacked = make_member(project, "reviewer"), hacked_run(project, (0, 0, 2, 3), name="hacked")
    flagged = flag(hacked.episodes.filter(call_count=3).first(), admin, f"@{reviewer.username}, it repeats")
    reply(flagged, reviewer, "So it does.")
    queue = make_queue(trained, admin, random=3, reviews_each=2)
    for user in (admin, reviewer):
        review_all(queue, user)
    save_filter(project, admin, "Well paid", "reward_min=1")
    invites.create(project, admin, Role.VIEWER)
    create_token(reviewer, "notebook", read_only=True, project=project, days=30)
    ingest(make_run(project, "branched"), episodes=[branched()])
    make_sweep(project, admin)
    save_view(project, admin, "Finished", "status=finished")
    report = make_report(project, admin, queries_of(hacked, trained, queue), frozen=True)
    add_comment(report, reviewer, "Yes.")
    # They name the machine that this ran on.
    Worker.objects.all().delete()
    for model, field in ((LogLine, "text"), (Provenance, "place")):
        model.objects.update(**{field: Replace(field, Value(str(home())), Value("~/.turnlens"))})


def keep_files(run_id, folder):
    client, run, folder = signed_in(), Run.objects.get(id=run_id), Path(folder)
    (folder / "run.jsonl.gz").write_bytes(bytes_of(client.get(f"/api/v1/runs/{run.id}/export")))
    (folder / "suite.jsonl").write_bytes(bytes_of(client.get(f"/projects/{run.project_id}/suite")))
    (folder / "config.toml").write_text(as_toml(run.config))
    telling = sorted(action_traits(hack()).keys() - action_traits(honest()).keys())
    scorer = Scorer(intercept=-3, weights=dict.fromkeys(telling, 6 / len(telling)))
    (folder / "scorer.json").write_text(scorer.as_json())
    (folder / MANIFEST).write_bytes(
        b"".join(storage().chunks(f"{key_of(run.checkpoints.last())}/{MANIFEST}"))
    )


def signed_in():
    admin = User.objects.get(is_superuser=True)
    client = Client(headers={"Host": "127.0.0.1", "Authorization": f"Bearer {create_token(admin)}"})
    client.force_login(admin)
    return client


def get(client, address):
    answer = client.get(address)
    assert answer.status_code == 200, (address, answer.status_code)
    return answer


def print_answers():
    """What the API says of the site, and how many rows it has of each kind. Each run's pages must open."""
    client, routes = signed_in(), ["projects", "runs", "annotations", "behaviours", "episodes?limit=1000"]
    routes += ["sweeps", *(f"reports/{report.id}" for report in Report.objects.all())]
    for run in Run.objects.all():
        routes += [f"runs/{run.id}{part}" for part in ("", "/steps", "/scores", "/alarms", "/controls")]
        routes += [f"runs/{run.id}/results"] * (run.kind == Run.Kind.EVALUATION)
        episodes = list(run.episodes.order_by("id").values_list("uuid", flat=True))
        routes += [f"episodes/{one}" for one in episodes[:: max(1, len(episodes) // 8)]]
        pages = [f"/runs/{run.id}", f"/runs/{run.id}/episodes"]
        for page in pages + [f"/episodes/{one}" for one in episodes[:1]]:
            get(client, page)
    answers = {route: get(client, f"/api/v1/{route}").json() for route in routes}
    kept = (one for one in apps.get_models() if not PASSING & {one._meta.app_label, one._meta.label})
    rows = {one._meta.label: one.objects.count() for one in kept}
    json.dump({"answers": answers, "rows": rows, "key": resolve("endpoint", "paid").key}, sys.stdout)
