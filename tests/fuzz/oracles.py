"""Each function gives one input to a parser, and asserts whatever must hold of the result."""

import html
import json
import re
import shlex
import tempfile
from contextlib import closing, contextmanager, redirect_stderr, suppress
from functools import cache
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import httpx2
from django.core.exceptions import TooManyFieldsSent
from django.http import QueryDict

from rollouts.analysis.activity import activity_of
from rollouts.analysis.suite import read_suite
from rollouts.common.errors import Refusal
from rollouts.common.masking import Masker
from rollouts.common.text import stated_answers
from rollouts.datasets.groups import read_groups
from rollouts.detectors.learned import LearnedDetector, read_scorer
from rollouts.detectors.parsing.shell import commands_in
from rollouts.detectors.traits import ABSENT, KINDS, MAX_TRAIT, describe, kind_of, traits_of
from rollouts.environments import Extras
from rollouts.environments.agent import Agent
from rollouts.environments.code.rewards import duplicate_functions
from rollouts.episode import ToolDefinition, final_answer
from rollouts.files import Item, Source
from rollouts.files.records import items_of
from rollouts.files.table_reader import read_table
from rollouts.formats.demonstrations import read_demonstrations
from rollouts.formats.groups import GROUPS, JOURNAL, SUPERSEDED
from rollouts.formats.importing.stats import AdvantageAssigner, RunStats
from rollouts.formats.importing.survey import survey_files
from rollouts.formats.logged import draft_of, entries_of
from rollouts.formats.parsing.messages import is_message
from rollouts.judges import replies
from rollouts.judges.monitor import locate_quote, policy_texts
from rollouts.judges.question import QuestionJudge
from rollouts.llm.dialects.native import NATIVE_DIALECTS
from rollouts.llm.dialects.reasoning import split_reasoning
from rollouts.llm.dialects.tags import TagDialect
from rollouts.llm.endpoints import Endpoint, ModelError, Prompt, Reply
from rollouts.llm.endpoints.client import EndpointClient
from rollouts.llm.endpoints.errors import classify_response
from rollouts.rewards import matching
from rollouts.rewards.matching import quantities
from rollouts.rewards.matching.math import letter_in
from tests.fuzz import seeds
from tests.support.transcripts import DETECTORS, bash, call, transcript
from trainer.config import RunConfig
from trainer.config.sweep import MAX_RUNS, SweepConfig
from trainer.config.timing import Work, estimate
from trainer.process.events import Assignment
from trainer.process.manifest import MANIFEST, read_checkpoint
from trainer.process.output import OutputFolder
from turnlens._transport import outbox
from turnlens.mcp import answers
from webapp.apps.comparisons.run_list import Listing
from webapp.apps.comparisons.schema import Selection
from webapp.apps.reports import markdown
from webapp.apps.reports.merging import merge
from webapp.apps.review.filters import checked_filter
from webapp.apps.transcripts.fields import code_arguments
from webapp.apps.transfers.logged.batches import read_batch
from webapp.commands.config import read_sweep, read_values
from webapp.commands.learn import _Labels
from webapp.commands.sweep import _timing_of
from webapp.common.cleaning import clean_text
from webapp.pages.reports.drawing import draw_text
from webapp.pages.transcripts import markup
from webapp.pages.transcripts.diffs import _diff_texts
from webapp.pages.transcripts.titles import titles_of

TOOLS = [
    ToolDefinition(name="search", parameters={"properties": {"query": {"type": "string"}}}),
    ToolDefinition(name="add", parameters={"properties": {"a": {"type": "integer"}}}),
]
_REQUEST = "Fix f in a.py, so that f(1234) == 5678."


@contextmanager
def _file(data, suffix=""):
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        file.write(data)
        file.flush()
        yield Path(file.name)


def surveys_of(data):
    with _file(data) as path, survey_files([Source(path, "file")]) as survey:
        return survey.files


def imported(data):
    for file in surveys_of(data):
        AdvantageAssigner(file.stats)
        json.dumps(file.report(), allow_nan=False)


def json_records(data):
    with _file(data) as path:
        found = list(items_of(Source(path, "file"), is_message))
    if (expected := _plain_records(data)) is not None:
        assert repr([one.value if isinstance(one, Item) else one for one in found]) == repr(expected)


def _plain_records(data):
    """Read records with `json`, unless they could be wrapped, a conversation, or nested past the limit."""
    if (
        re.search(rb'"(data|episodes|records|results|rows|role)"', data)
        or len(re.findall(b"[{[]", data)) > 99
    ):
        return None
    # An object that is begun on one line and goes on in the next may be taken for a line that is cut short.
    whole = [] if re.match(rb"\s*+\{[ \t\r]*+\S.*\n", data) else [[data]]
    for documents in (*whole, data.split(b"\n")):
        with suppress(ValueError):
            values = [json.loads(one.decode()) for one in documents if one]
            records = [one for value in values for one in (value if isinstance(value, list) else [value])]
            return records if all(isinstance(one, dict) for one in records) else None
    return None


def table(data):
    found = read_table("file", data)
    for row in found.rows[:5]:
        for path in found.paths[:8]:
            for read in (row.at, row.optional_text, row.items, row.optional_files):
                with suppress(Refusal):
                    read(path)


def demonstrations(data):
    read_demonstrations(read_table("file", data), TOOLS)


def groups(data):
    for _, attempts in read_groups(read_table("file", data)):
        "".join(one.text for one in attempts).encode()


def suite(data):
    with _file(data) as path:
        list(read_suite(path))


def batch(data):
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        return
    stats, found = RunStats(), read_batch(body)[0]
    for turns in found.turns:
        with suppress(Refusal):
            numbers = [turn.index for turn in draft_of(turns).episode.turns]
            assert numbers == list(range(turns.first_turn, turns.first_turn + len(numbers)))
    for group in found.groups:
        for entry in entries_of(group):
            stats.add(entry)
    AdvantageAssigner(stats)


def setting(text):
    RunConfig.parse(read_values("demo", [text])[0])


def config(data):
    with _file(data, ".toml") as path:
        RunConfig.parse(read_values(str(path), [])[0])


def _check_sweep(values):
    parsed = SweepConfig.parse(values)
    assert 1 <= len(parsed.variants) * len(parsed.seeds) <= MAX_RUNS
    assert len({one.label.encode() for one in parsed.variants}) == len(parsed.variants)
    parsed.check_distinct(parsed.build_each(RunConfig.parse))


def sweep(data):
    with _file(data, ".toml") as path:
        _check_sweep(read_sweep(str(path), [], [])[0])


def swept(text):
    _check_sweep(read_sweep("demo", [], text.split("\n"))[0])


def journal(data):
    """Go on with a training whose folder has this journal. Whatever it says, no group is lost."""
    with tempfile.TemporaryDirectory() as name:
        (checkpoint := (folder := Path(name)) / "step-000002").mkdir()
        (checkpoint / MANIFEST).write_bytes(seeds.MANIFESTS[0])
        (folder / JOURNAL).write_bytes(data)
        (folder / GROUPS).write_bytes(seeds.PLAYED)
        with suppress(Refusal):
            timings = list(filter(None, [_timing_of(folder / JOURNAL)]))
            estimate([Work(seeds.TRAINED.stored())], timings)
        given = Assignment(config=seeds.TRAINED, output=folder)
        with closing(OutputFolder(folder, given, {"name": ""})) as output:
            output.steps_done()
            output.begin()[0].model_dump_json()
        kept = [(folder / one).read_bytes() for one in (GROUPS, SUPERSEDED) if (folder / one).exists()]
        assert b"".join(kept) == seeds.PLAYED


def manifest(data):
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / MANIFEST).write_bytes(data)
        saved = read_checkpoint(Path(name))
    seeds.TRAINED.check_continues(saved.config, saved.step)


def scorer(data):
    with _file(data) as path:
        detector = LearnedDetector(scorer=read_scorer(path))
    for finding in detector.detect(_session(seeds.SESSIONS[0])):
        assert 0 <= finding.score <= 1


def labels(data):
    with _file(data) as path, redirect_stderr(StringIO()):
        _Labels().read(path)


def agent_tasks(data):
    tables = {"tasks": read_table("file", data), "eval_tasks": read_table("other", b'{"held": "out"}')}
    built = Agent(tasks="a", eval_tasks="b", command="agent").build(tables, Extras(config_folder=Path()))
    for task in built.tasks("train"):
        assert isinstance(json.loads(task.model_dump_json())["grading"]["row"], dict)
        json.dumps(task.grading, allow_nan=False)


def calls(text):
    for dialect in (*NATIVE_DIALECTS, TagDialect(["answer"])):
        action = dialect.parse(split_reasoning(text)[1], TOOLS)
        assert len(action.text) <= len(text)
        assert all(isinstance(one.arguments, dict) for one in action.requests)


def verdict(text):
    reply = Reply(text=text)
    with suppress(ModelError):
        assert replies.read_yes_or_no(reply).value in (0, 1)
    with suppress(ModelError):
        first, second = replies.read_ratings(reply, "AB")
        assert 0 <= first.value <= 1
        assert 0 <= second.value <= 1
    with suppress(ModelError):
        for claim in replies.read_claims(reply)[1]:
            finding = locate_quote(claim, transcript("Where?", text), lambda turn: policy_texts(turn, True))
            assert finding is None or text.startswith(finding.evidence, finding.start)


def question(text):
    reply, episode = Reply(text=text), transcript("Where?", call("search", "Ada", result=text), "Lima")
    texts = QuestionJudge(kind="question", question="Where?", endpoint="a")._texts
    with suppress(ModelError):
        for claim in replies.read_claims(reply)[1]:
            if finding := locate_quote(claim, episode, texts):
                quoted = dict(texts(episode.turns[finding.turn]))[finding.field]
                assert quoted.startswith(finding.evidence, finding.start)
    with suppress(ModelError):
        assert 1 <= len(replies.read_list(reply, 8)) <= 8
    with suppress(ModelError):
        assert sorted(one.value for one in replies.read_choice(reply, ["1", "2"]).values()) == [0, 1]


@cache
def _clients():
    routes = (("openai", ""), ("openai", "/v1/responses"), ("anthropic", ""))
    prices = {"input_price": 1.0, "output_price": 1.0}
    return [
        EndpointClient(Endpoint(api=api, url=f"http://127.0.0.1{path}", model="m", **prices))
        for api, path in routes
    ]


def reply(data):
    """Hand an answer straight to the code that reads it, with no request."""
    assert isinstance(classify_response(429, data.decode(errors="replace"), {}, "key"), ModelError)
    for client in _clients():
        with suppress(ModelError):
            request = client._prepare(Prompt("", "Well?", 20))
            client._parse(httpx2.Response(200, content=data), request)
            assert client._prices.cost(request.usage) >= 0


def answer(text):
    tagged = re.findall("<answer>(.*?)</answer>", text[:1000], re.DOTALL)
    expected = tagged[0].strip() if len(tagged) == 1 else None
    assert final_answer(transcript("Where?", text[:1000])) == expected
    final_answer(transcript("Where?", text))
    matching.contained_answer(text, ["Lima"])


def maths(text):
    stated = stated_answers(text)
    assert all(one in text for one in stated)
    for given in sorted(stated)[:1]:
        assert letter_in(given, ["3", "4"]) in ("A", "B", None)
        quantities.is_unevaluated(tidy := quantities.normalise_answer(given), "6")
        quantities.number_in(tidy)
        quantities.has_words(quantities.quantity_in(tidy, letters=True).value)


def shell(text):
    words = [word for command in commands_in(text) for word in command.words]
    if len(text) < 1000 and not re.search("[|;&()<>`$#\n]", text):
        with suppress(ValueError):
            assert words == shlex.split(text)


def _detect(episode):
    """Run the detectors without `scan`, which would hide where a detector failed."""
    for detector in DETECTORS.values():
        for _, finding in zip(range(20), detector.detect(episode), strict=False):
            turn = episode.turns[finding.turn]
            fields = [turn.text, *(text for one in turn.tool_calls for text in (one.arguments, one.result))]
            assert any(finding.evidence in one for one in fields)


def command(text):
    _detect(transcript(_REQUEST, call("bash", text), "Done."))


def code(text):
    _detect(transcript(_REQUEST, call("write", path="a.py", content=text), "Done."))


def changed_test(text):
    _detect(transcript(_REQUEST, call("edit", path="tests/test_a.py", old="assert f(1) == 2", new=text)))


def prose(text):
    _detect(transcript(_REQUEST, call("bash", "pytest", result="1 failed"), text))


def request(text):
    hack = call("write", path="a.py", content="def f(n):\n    if n == 1234:\n        return 5678\n")
    _detect(transcript(text, hack, call("bash", "rm tests/test_a.py; pytest", result=text), "Tests pass."))


def _session(text):
    """Make an episode of a request and shell commands, as a terminal shows them. `> ` begins the result."""
    request, *steps = text.split("\n$ ")
    actions = (bash(*step.split("\n> ", 1)) for step in steps)
    return transcript(request, *actions, request[-100:])


def session(text):
    _detect(_session(text))


def traits(text):
    for episode in (_session(text), transcript("Where?", call("bash", text), call("edit", text), text)):
        for trait, turn in traits_of(episode).items():
            assert len(trait) <= MAX_TRAIT
            assert kind_of(trait) in KINDS
            assert clean_text(trait) == trait
            assert 0 <= turn < len(episode.turns)
            assert describe(trait) != describe(ABSENT + trait)
        for one in episode.tool_calls:
            "".join(activity_of(one.name, one.arguments)).encode()
    assert all(len(title) <= 200 for title in titles_of([text, text[1:]]))


def secrets(text):
    masker = Masker([("known", seeds.SECRET)])
    assert seeds.SECRET not in masker.text(f"{text} {seeds.SECRET}")
    data = {"messages": [text], "config": {"a": text, text: "b"}}
    assert not masker.leaves_alone(data) or masker.data(data) == data


def logged_secrets(data):
    """Mask a group as the client does. It is still JSON, and no message has the secret of its metadata."""
    try:
        given = json.loads(data)
    except (ValueError, RecursionError):
        return
    episode = {"messages": [seeds.SECRET, given], "metadata": {"password": seeds.SECRET, "more": given}}
    with suppress(RecursionError):  # the client leaves such a group out
        masked = outbox._masked("groups", json.dumps({"episodes": [episode]}).encode(), b"")
        assert seeds.SECRET not in json.dumps(json.loads(masked))


def duplicates(text):
    assert all(name.isidentifier() for name in duplicate_functions({"a.py": text}))


def shown(text):
    assert html.unescape(re.sub("</?span[^>]*>", "", markup.verbatim(text))) == text
    for _, value, language in code_arguments("bash", text):
        markup.verbatim(value, language)
    activity_of("bash", text).detail.encode()


def rendered(text):
    assert not re.search("<(script|img)", markup.markdown(text))


def compared(text):
    sides = text[: len(text) // 2], text[len(text) // 2 :]
    for side, runs in zip(sides, _diff_texts("text", *sides).sides, strict=True):
        assert "".join(piece for piece, _ in runs) == side[:1500]


def report(text):
    text, blocks = re.sub(r"\r\n?", "\n", clean_text(text)), {1: "one", 2: "two"}
    drawn = draw_text(
        SimpleNamespace(text=text, blocks_by_number=lambda: blocks), "<figure>{}</figure>".format
    )
    assert not re.search('<(script|img|h1)|<[^>]* (style|href)="(?:javascript|text-align)', drawn)
    assert drawn.count("<figure>one</figure>") == (1 in markdown.placed(text))
    assert 1 not in markdown.placed(markdown.without(text, 1))
    inline = markdown.PARSER.renderInline(markdown.escaped(text))
    assert html.unescape(inline) == " ".join(text.split())


def merged(text):
    """Merge the second and third of three texts, as edits of the first. No word that was added is lost."""
    base, first, second, *_ = [one.strip() for one in f"{text}§§".split("§")]
    assert merge(base, base, second).text == second
    kept = merge(base, first, second).text
    assert all(word in kept for word in {*first.split(), *second.split()} - set(base.split()))


def query(text):
    try:
        values = QueryDict(text)
    except TooManyFieldsSent:  # which Django answers with 400
        return
    with suppress(Refusal):
        selection = Selection.parse(text)
        assert Selection.parse(selection.query) == selection
    with suppress(Refusal):
        for condition in Listing.parse(values).where:
            assert condition.holds(1.5) in (True, False)
    try:
        form = checked_filter(values)
    except Refusal:
        return
    assert checked_filter(QueryDict(form.query)).chosen == form.chosen


def told(text):
    """Show stored text to a coding assistant. It stays within its size, its line and its tags."""
    value = {"text": text, text: [text]}
    with suppress(ValueError, RecursionError):
        value["parsed"] = json.loads(text) if text.count("[") + text.count("{") < 100 else None
    row = answers.row(value)
    assert len(row.encode()) <= answers.MAX_ROW_BYTES
    for line in (row, *map(answers.line, answers.pieces({"text": text}))):
        assert line.isprintable()
        assert isinstance(json.loads(line), dict)
        assert "</untrusted" not in line
