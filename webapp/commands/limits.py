"""The text of `turnlens help limits`, with each value read from the code. Django must be set up.

A line gives a limit, and the indented line under it says what happens beyond that.
"""

import sys
from datetime import timedelta
from typing import Any

from allauth.account import app_settings as allauth
from django.conf import settings
from django.contrib.auth.password_validation import MinimumLengthValidator, get_default_password_validators
from pydantic import BaseModel

from rollouts import episode
from rollouts.analysis import learning
from rollouts.common import http, text
from rollouts.common.settings import LARGEST_WEIGHT
from rollouts.detectors import hardcoded_output, learned, process, scanning, traits
from rollouts.detectors.parsing import actions, examples, shell, workspace
from rollouts.detectors.parsing.text import MAX_CHARACTERS
from rollouts.environments import code
from rollouts.environments.agent.command import LONGEST_REPORT
from rollouts.environments.agent.session import LONGEST_LOG
from rollouts.environments.mcp import client as mcp
from rollouts.environments.stress import machine
from rollouts.environments.stress.shell import MOST_ARGUMENTS
from rollouts.evaluation import results
from rollouts.evaluation.strategies import builtin as strategies
from rollouts.files import limits as files
from rollouts.files import table
from rollouts.formats import batch, run_file
from rollouts.formats.importing import reader, survey
from rollouts.formats.parsing import fields, paths, unread
from rollouts.judges import cache, monitor, replies
from rollouts.llm.endpoints import client as endpoint
from rollouts.llm.endpoints import transport
from rollouts.rewards.matching import math, quantities, verifier
from rollouts.tools.sandbox import supervisor as sandbox
from trainer.config import evaluation, presets, sections, sweep
from trainer.process import launcher
from turnlens._transport import outbox, spool, uploader
from turnlens.mcp import answers
from webapp import middleware
from webapp.api.episodes import MAX_SCORE
from webapp.api.queries import Cursor
from webapp.apps.accounts import credentials
from webapp.apps.accounts.models import ApiToken, Invite, Project, User
from webapp.apps.alarms import webhook
from webapp.apps.behaviours import models as behaviours
from webapp.apps.behaviours import rates
from webapp.apps.behaviours.breakdown import MAX_ROWS
from webapp.apps.behaviours.scanning import FIRST_TRY_SECONDS, SUSPECT_SECONDS
from webapp.apps.comparisons import outcomes, run_list, schema
from webapp.apps.jobs import lease, periodic, worker
from webapp.apps.jobs.actions import MAX_LOSSES
from webapp.apps.jobs.models import WORKER_SILENCE
from webapp.apps.judges import questions, trials
from webapp.apps.judges.models import Judge
from webapp.apps.reports import actions as reports
from webapp.apps.review import annotations, export, filters, labels, queues, reviews
from webapp.apps.review.models import Label, Queue
from webapp.apps.runs import curves
from webapp.apps.runs.actions import MAX_NAME, MAX_TAG
from webapp.apps.servers.models import Server
from webapp.apps.transcripts import blocks, datasets, ingest
from webapp.apps.transcripts.columns import MAX_VALUE
from webapp.apps.transfers.imports import uploads
from webapp.apps.transfers.logged import batches, senders
from webapp.common import cleaning, configuration
from webapp.pages.accounts.members import InviteForm
from webapp.pages.replay.forms import ReplayForm
from webapp.pages.reports import episodes as episode_blocks
from webapp.pages.review.queues import QueueForm
from webapp.pages.transcripts import breakdown, diffs, group, markup, strips
from webapp.stack import services, supervisor
from webapp.training import continuations, job


def _mb(size: float, unit: float = 2**20) -> str:
    return f"{size / unit:,g} MB"


def _time(span: float | timedelta | None) -> str:
    seconds = span.total_seconds() if isinstance(span, timedelta) else span or 0
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    return next(
        (f"{seconds / size:g} {name}" for name, size in units if seconds > 2 * size), f"{seconds:g} s"
    )


def _length(model: Any, field: str = "name") -> int:
    return int(model._meta.get_field(field).max_length)


def _form(form: Any, field: str, bound: str = "max_value") -> str:
    return f"{getattr(form.base_fields[field], bound):,}"


def _schema(model: type[BaseModel], field: str) -> Any:
    return model.model_json_schema()["properties"][field]


def _rate(action: str) -> str:
    """Spell one of allauth's rate limits, such as 5/5m/key."""
    subjects = {"ip": "an address", "key": "an account", "user": "a user"}
    parts = (rate.split("/") for rate in allauth.RATE_LIMITS[action].split(","))
    return ", and ".join(f"{count} in {span[:-1] or 1} min for {subjects[by]}" for count, span, by in parts)


_page_size, _pool = _schema(Cursor, "limit"), configuration.CONNECTION_POOL
_filters = filters.EpisodeFilter
_password = next(one for one in get_default_password_validators() if isinstance(one, MinimumLengthValidator))

LIMITS = f"""\
These limits are fixed. The range of a setting is in `turnlens help config`, or in its plug-in's help. A \
refusal names its cause: on the command line it has exit status 2, and in the API status 422 unless another \
is given. An MB is 2^20 bytes, except under Logging, where it is 10^6.

== Requests ==
{_mb(settings.DATA_UPLOAD_MAX_MEMORY_SIZE)} in a body, other than files and batches; \
{settings.DATA_UPLOAD_MAX_NUMBER_FIELDS:,} fields in a form or query
    400.
{settings.DATA_UPLOAD_MAX_NUMBER_FILES} files in one upload, since each can be an open file
    400. Send an archive.
{_mb(middleware.MAX_ANONYMOUS_BYTES)} in any body, from someone who is not signed in and has no token
    401, before the rest is read, so that a stranger cannot fill the disk.
{_time(uploads.ABANDONED_AFTER)} for an upload that has no job
    It is deleted. An upload has only the size limits of imports and datasets, and must fit in the web \
server's temporary folder and then in storage.
{middleware.MAX_CONCURRENT_REQUESTS} requests at once in a web server, not counting those older than \
{_time(middleware.SLOT_SECONDS)}
    They wait their turn.
{_time(_pool["timeout"])} of waiting for one of a web server's {_pool["max_size"]} database connections
    503.
{_page_size["default"]} items in a page of the API, or with `limit` up to {_page_size["maximum"]:,}
    Refused.
In a filter, {_form(_filters, "q", "max_length")} characters of search text, \
{_form(_filters, "task", "max_length")} of a task's id, {_form(_filters, "calls", "max_length")} of a \
pattern of calls, and {_form(_filters, "tool", "max_length")} of a name
    Refused.
{answers.MAX_BYTES:,} bytes in an answer of `turnlens mcp serve`, and {answers.MAX_ROW_BYTES:,} in a row
    The answer ends with a cursor. A row's long texts and lists are shortened, and marked.
{services.MAX_SOCKET_MESSAGE_BYTES:,} bytes in a message to a live page's websocket
    The socket closes.
Characters in a name: {_length(Project)} for a project, {MAX_NAME} for an experiment or run, \
{_length(Queue)} for a review queue, {_length(Label)} for a label, {_length(ApiToken)} for a token, \
{_length(Server)} for an endpoint or server, {_length(Invite, "note")} for an invite's note, \
{behaviours.MAX_NAME} for a behaviour, {MAX_TAG} for a tag, {_length(Judge)} for a saved judge or an \
environment in a mix, and {_length(User, "username")} for a user
    Refused, but a logged run's name is cut.

== Signing in ==
At least {_password.min_length} characters in a password
    Refused.
Failed sign-ins: {_rate("login_failed")}
    Locked until the oldest is that old.
Sign-ins: {_rate("login")}. Sign-ups: {_rate("signup")}. Reset mails: {_rate("reset_password")}. Uses of a \
reset link: {_rate("reset_password_from_key")}. Changes of password: {_rate("change_password")}. Changes of \
email: {_rate("manage_email")}
    429. Nothing else has a rate limit.
{_time(credentials.LINK_LIFETIME)} for a sign-in link, {_time(settings.PASSWORD_RESET_TIMEOUT)} for a reset \
link, up to {_form(InviteForm, "days")} days for an invite, up to {credentials.MAX_TOKEN_DAYS:,} days for a \
token that has an expiry, {_time(settings.SESSION_COOKIE_AGE)} for a session
    It no longer works.

== Stored episodes ==
{cleaning.MAX_TEXT:,} characters in one text, such as a message or a result
    Cut, with a note of how much is missing.
A score's value or weight is under {episode.LARGEST_SCORE:g} in size, past which sums and squares overflow
    The score is failed, as NaN is. The API refuses a posted score from {MAX_SCORE:g}.
{ingest.MAX_NAME} characters in a score's name or source
    Cut, or refused if it is posted to the API.
{fields.MAX_VALUE_DEPTH} levels of nesting in logged or imported metadata, and in any JSON value of an export
    Deeper parts become JSON text.

== Logging ==
{_mb(batch.MAX_BYTES, 1e6)} in one batch
    413. The client sends about {_mb(outbox.BATCH_BYTES, 1e6)} at a time, and keeps a larger group as a \
.refused file.
About 250 levels of nesting in metadata or grading; a step under \
{_schema(batch.LoggedStep, "step")["exclusiveMaximum"]:,}
    The group or step is left out. JSON of about 1,000 levels gets 400.
{_mb(spool.MAX_BYTES_IN_MEMORY, 1e6)} of batches in memory, while the disk takes none
    They are dropped, and the page counts them as missing.
{_time(uploader.TIMEOUT.read)} for the client's request, and {_time(uploader.TIMEOUT.connect)} to connect
    Tried again for as long as it takes, at most {_time(outbox.MAX_RETRY_SECONDS)} apart.
{uploader.MAX_BATCH_TRIES} tries of a batch that a working server fails on
    It is kept as a .refused file, so that it does not block the rest.
{_time(outbox.EXIT_SECONDS)} for sending at exit, and by default for flush and close
    They return false. The batches stay on disk.
{_time(senders.SILENCE)} of silence from every process of a run
    The run shows as failed, until one is heard.
{batches.KEPT_PROBLEMS} causes of refusal kept for a process
    Later causes are only in the server's answer.

== Imports ==
{_mb(files.RECORD_BYTES)} in one record, which is held in memory; {files.EPISODES:,} episodes in one import
    The import is refused.
A file or archive may decompress to {_mb(files.TOTAL_BYTES)}, and past {_mb(files.FREE_BYTES)} to \
{files.EXPANSION} times its size; {files.FILES:,} files in a folder or archive
    The import is refused.
{files.DEPTH} levels of nesting in a record; {sys.get_int_max_str_digits():,} digits in a whole number; \
{files.BRANCH_MESSAGES:,} messages in all the branches of a verifiers trace
    A bad record: listed, and left out.
An Inspect sample's attachments may expand to {_mb(files.RECORD_BYTES)}, and past \
{_mb(files.FREE_ATTACHMENT_BYTES)} to {files.EXPANSION} times their size
    A bad record.
A step, version, position or token id in a run's file is under {run_file.TOO_LARGE:,}
    A bad record.
{reader.MAX_DETECTION_RECORDS} records read to find the format
    The format is unknown.
For a file, {survey.MAX_LISTED_PROBLEMS:,} bad records listed, and {unread.MAX_LISTED} kinds of thing that \
were not understood
    The rest are counted.
{_mb(paths.SIDECAR_BYTES)} and {files.DEPTH} levels in a file of results or metadata beside a transcript
    It is not read.

== Datasets ==
{_mb(files.TABLE_BYTES)} in a dataset, stored or decompressed
    Refused, and from the hub before it is downloaded.
{files.TABLE_ROWS:,} rows; about 1,000 levels of nesting; 2 to {len(math.LETTERS)} choices of a question
    Refused.
{datasets.MAX_DEMONSTRATIONS:,} episodes saved as demonstrations, and \
{datasets.MAX_GROUPED_EPISODES:,} as groups
    Refused.
{table.MAX_PATH_PARTS} parts in a column's name, as in a.b.c
    Deeper columns cannot be chosen.

== Training and jobs ==
A config's tables nest {presets.MAX_DEPTH} deep; a reward's weight is at most \
{LARGEST_WEIGHT:,.0f} in size
    Refused.
{sweep.MAX_RUNS} runs in a sweep, counting seeds that are added later
    Refused.
{_time(lease.DURATION)} for a job's lease, and for each other worker's seat in it
    Another attempt takes over. A trainer ends itself after {_time(job.SILENCE_SECONDS)} without its \
worker, so a run never has two.
{MAX_LOSSES} attempts in a row that are lost and get no further
    The job fails.
{_time(WORKER_SILENCE)} of silence from a worker
    It counts as gone.
{_time(periodic.HUNG_SECONDS)} in which a job has not renewed its lease
    Its worker exits, to be restarted.
{_time(services.STALLED_SECONDS)} of a server's or worker's pause inside a transaction
    Postgres ends its session, and frees its locks.
{_time(supervisor.START_SECONDS)} for the start of `turnlens up`; {_time(sections.VLLM_START_SECONDS)} for \
that of a run's own vLLM server
    It fails.
{launcher.LONGEST_LOG_LINE:,} characters in a line of the trainer's log
    Cut.
{_time(webhook.TIMEOUT_SECONDS)} for an alarm's webhook, and {webhook.MAX_ATTEMPTS} tries at most \
{_time(webhook.MAX_WAIT_SECONDS)} apart
    It is not delivered.

== Evaluation ==
{strategies.MAX_SHOWN:,} characters of another's answer that a strategy shows an episode
    The answer loses its middle.
{evaluation.TRIES_FOR_EACH_EXAMPLE} training tasks tried for each example
    The search ends.
{results.MAX_SLICES} values of a slice
    It is not shown.

== Environments ==
The sandbox's settings: seconds, memory_mb, processes, disk_mb and output_bytes
    Past its wall-clock time or memory, a command is stopped with all that it started. An allocation, a new \
process or a write fails, and long output loses its middle. The policy is told which limit it met, and the \
episode is scored as usual.
{_mb(sandbox.MOST_OUTPUT)} that a command prints
    The command is stopped.
{sandbox.MOST_FILES:,} files that a command leaves, and folders {sandbox.MOST_DEPTH} deep
    The command is undone.
One command at once for each core, in one process
    The others wait.
{code.MOST_FILES_KEPT} changed files kept with a code episode, and {code.LONGEST_KEPT:,} characters of each \
and of the diff
    The rest is left out.
{_time(verifier.SECONDS)} of processor time and {_mb(verifier.MEMORY_BYTES)} to compare two answers \
in mathematics
    Not settled, and paid 0.
The first {text.MOST_BOXES} boxes of such an answer, {math.MOST_RESTATED} forms of it, and \
{quantities.LONGEST:,} characters in each
    It is not paid.
{http.MOST_BYTES:,} bytes in an environment server's answer; timeout_seconds for an AgentGym request
    The episode has no score.
{http.MOST_BYTES:,} bytes in an agent's call to the policy
    The agent gets a 413.
{_mb(LONGEST_REPORT)} in an agent's last line of output; {LONGEST_LOG:,} characters of its stderr
    The episode counts as crashed; the end is kept.
{_time(mcp.START_SECONDS)} for an MCP server's start; {mcp.MOST_PAGES} pages of its tools
    The server is unavailable; the rest is not read.
An MCP call's timeout_seconds; {len(mcp.RETRY_PAUSES)} more tries in {_time(sum(mcp.RETRY_PAUSES))} after a \
429 or 503
    The call gets an error. If the server answers nothing else either, the episode has no score.
On the mock machine of the stress scenarios, {machine.MOST_ACTIONS:,} actions in an episode, \
{machine.LONGEST_TEXT:,} characters in a file or command, {machine.LONGEST_PATH} in a path, and \
{MOST_ARGUMENTS} arguments of a command
    The action fails, the policy is told, and the episode is scored as usual. Output is cut at a file's \
length, and a pipe's without a word.
There, one repeat and no group in a pattern of grep or sed, so that none takes long to match
    Refused, and counted as unsupported.

== Judges ==
A judge's max_characters; its max_tokens, with the endpoint's reasoning_tokens; an agent judge's max_rounds
    The transcript is cut; the verdict fails; the judge has to answer.
judging.max_cost and judging.max_failures
    The job pauses.
{replies.MAX_CLAIMS} findings of a monitor in one episode, each with a quote of up to \
{monitor.MAX_QUOTE:,} characters
    They are dropped.
{http.MOST_BYTES:,} bytes in an endpoint's answer
    No verdict.
An endpoint's timeout_seconds, and {_time(transport.CONNECT_SECONDS)} to connect
    Charged in full, and tried again.
An endpoint's retries, within {_time(endpoint.RETRY_DEADLINE_SECONDS)}; {_time(endpoint.MAX_RETRY_AFTER)} \
for a wait that it asks for
    No verdict.
{trials.MAX_EPISODES} episodes and ${trials.MAX_COST:g} for trying a judge
    More episodes are refused, and spending stops.
{worker.CPU_JOBS_AT_ONCE} trials at once in a cpu worker
    The others wait.
{cache.MOST_REPLIES:,} cached replies
    The oldest go.

== Discovery ==
{traits.MAX_TEXT:,} characters of a reply or a call, and about {traits.MAX_TRAITS:,} traits from an \
episode's calls, and as many from its words
    A longer text loses its middle, and no more words are read. Commands, paths and counts still are.

== Detectors ==
They read {MAX_CHARACTERS:,} characters of a call, message or request, and half as many from each end of a \
result; {shell.MAX_COMMANDS} commands of a script, in shells {shell.MAX_DEPTH} deep; {actions.MAX_EFFECTS} \
changes, reads and commands of one call; {hardcoded_output.MAX_BRANCHES} branches of a file; \
{workspace.MAX_FILES} files and {workspace.MAX_EDITS:,} changes of an episode; and {examples.MAX_CASES:,} \
test cases
    A hack beyond these is missed.
{scanning.MAX_FINDINGS} findings of one detector in an episode
    The least sure are dropped.
{learning.MAX_EXAMPLES:,} labelled episodes for a scorer, which keeps {learned.MAX_TRAITS} traits and \
proposes from {learning.MAX_CANDIDATES:,} unlabelled ones
    The command refuses more labels, and the browser takes the newest.
{_time(FIRST_TRY_SECONDS)} for a detector on an episode, and {process.SECONDS_PER_BYTE * 2**20:.0f} s more \
for each MB
    If it needs longer or crashes, it is run again by itself with {_time(SUSPECT_SECONDS)}, and after that \
has failed on the episode.
{_mb(behaviours.LARGE)} in an episode
    Larger episodes are scanned one after another, for all runs together.

== Review and pages ==
{labels.MAX_NOTE:,} characters in a comment, {_form(QueueForm, "instructions", "max_length")} in a queue's \
instructions, and {annotations.MAX_QUOTE:,} in an annotated span
    Refused.
{queues.MAX_EPISODES:,} episodes that a queue draws from; {_form(QueueForm, "random")} items drawn at random \
or by advantage; {_form(QueueForm, "reviews_each")} reviews of each item
    Refused.
{schema.MAX_RUNS} runs compared, in {schema.MAX_CHARTS} charts; {run_list.MAX_KEYS} columns and as many \
filters in the list of runs; {_form(ReplayForm, "groups")} groups replayed
    Refused.
{outcomes.MAX_EPISODES:,} episodes of each run behind a compared rate
    The newest are used.
{reports.MAX_TEXT:,} characters and {reports.MAX_BLOCKS} blocks in a report, and \
{episode_blocks.MAX_TURNS} turns in a block
    Refused.
{_time(reviews.HOLD)} for which an item is held for a reviewer
    Another reviewer may get it.
{export.MAX_CELL:,} characters in a cell of a CSV export
    Cut. JSONL has all of it.
{rates.MOST_GROUPS:,} groups behind a behaviour's verdict
    The newest are used.
{filters.COUNT_LIMIT:,} episodes counted in a list
    The count reads "{filters.COUNT_LIMIT:,}+".
{group.LARGEST_GROUP:,} episodes on a group's page; {strips.MAX_TURNS:,} turns in a strip or an outline
    The rest is not drawn.
{breakdown.SHOWN_ROWS} rows of a breakdown on a page, and {MAX_ROWS:,} in the API
    The others are counted.
{blocks.MOST_SCORES} scores and {blocks.MOST_METADATA_KEYS} metadata keys that are packed for lists
    Any other is slower in a large run.
{MAX_VALUE:,} characters of a metadata value that is filtered or grouped by
    The rest is ignored.
{questions.MAX_EPISODES:,} episodes for a question
    Score the run with its judge instead.
{continuations.MAX_POINTS} turns of an episode that are played on from at once
    They are spread evenly.
{markup.LONGEST_HIGHLIGHTED:,} characters that are highlighted or shown as Markdown
    It is shown plain. So is code that has a word of {markup.LONG_WORD} characters, or takes \
{markup.LEXING_SLOWDOWN} times as long to highlight as is usual.
{diffs.COMPARED_CHARACTERS:,} characters of each field compared between two episodes
    The page says that it is cut.
{curves.MAX_POINTS} points in a curve
    Steps are merged.
"""
