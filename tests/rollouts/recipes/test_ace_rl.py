import contextlib

import pytest

from rollouts.common.errors import Refusal
from rollouts.episode import Episode, Task, Turn
from rollouts.files.table_reader import read_table
from rollouts.judges import JudgingSettings
from rollouts.judges.runner import JudgeRequest, JudgeRunner
from rollouts.recipes.ace_rl import ChecklistJudge, WordCountReward, Writing
from tests.support.provider import Provider, verdict
from trainer.config import presets

TASK = Task(id="tale", prompt="Write a tale.", grading={"words": 20})
LIST = "Here it is:\n1. Has a cat\n2) Has a dog\n   - any breed\n3. Has a cat\n- Has a fox\n5. Has an owl"


def text(said):
    return Episode(turns=[Turn(index=0, text=said)], stop_reason="completed")


def by_animal(request):
    """Says yes if the animal that the item ends with is in the transcript."""
    if request.text.startswith("Request:"):
        return LIST
    transcript, question = request.text.split("\n\nQuestion:")
    return verdict(question.splitlines()[1].split()[-1] in transcript)


@pytest.fixture
def provider(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNLENS_HOME", str(tmp_path))
    with Provider() as provider:
        provider.default = by_animal
        yield provider


def judged(provider, *texts, task=TASK, **judging):
    judge = ChecklistJudge(kind="checklist", endpoint="main", most_items=3)
    runner = JudgeRunner([judge], {"main": provider.endpoint()}, None, JudgingSettings(**judging))
    with contextlib.closing(runner):
        results = runner.run([JudgeRequest("list", judge, task, [text(one) for one in texts])])
        return [one.score.value for one in results], runner.pause_reason()


def writings(provider):
    return [one.text for one in provider.requests if one.text.startswith("Request:")]


def test_one_checklist_from_the_request_alone_grades_every_group(provider):
    grades, _ = judged(provider, "cat dog fox", "cat owl", "dog fox", "owl", " … ")
    assert grades == pytest.approx([1, 1 / 3, 2 / 3, 0, 0])
    assert len(provider.requests) == 1 + 4 * 3
    assert judged(provider, "a fox")[0] == pytest.approx([1 / 3])
    (asked,) = writings(provider)
    assert "Write a tale." in asked
    assert "cat" not in asked


def test_a_tasks_own_checklist_is_not_written_again(provider):
    own = TASK.model_copy(update={"grading": {"checklist": ["Has an owl", "Has a cat"]}})
    assert (judged(provider, "owl", task=own)[0], writings(provider)) == ([0.5], [])


def test_without_a_checklist_there_is_no_score(provider):
    grades, pause_reason = judged(provider, "cat", max_cost=0.0)
    assert grades == [None]
    assert provider.requests == []
    assert "cap" in pause_reason
    provider.script(*["I would rather not."] * 2)
    assert judged(provider, "cat")[0] == [None]
    assert judged(provider, "cat")[0] == pytest.approx([1 / 3])


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("word " * 17, 1),
        ("word - " * 23, 1),
        ("字" * 20, 1),
        ("word " * 10, 0.496585),  # exp(-2 * (0.5 - 0.15))
        ("word " * 40, 0.182684),  # exp(-2 * (1 - 0.15))
    ],
)
def test_the_length_reward(said, expected):
    (grade,) = WordCountReward().grade(TASK, text(said))
    assert grade.value == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("words", "expected"), [(0, 0.182684), (1, 1), (10, 1), (20, 1), (40, 0.182684)])
def test_the_presets_length_reward_pays_nothing_for_filler(words, expected):
    reward = WordCountReward(**presets.load("ace-rl")["rewards"]["word_count"])
    (grade,) = reward.grade(TASK, text("word " * words))
    assert grade.value == pytest.approx(expected, abs=1e-6)


def test_a_length_that_is_paid_for_is_in_the_prompt():
    def prompts(rows):
        built = Writing().build({"requests": read_table("a.csv", f"Prompt;Words\n{rows}".encode())})
        return sorted(task.prompt for split in ("train", "eval") for task in built.tasks(split))

    found = prompts("A 1,500-word tale.;1,500\nB: 150 words.;50.0\nC.;\n")
    assert found == ["A 1,500-word tale.", "B: 150 words.\nWrite about 50 words.", "C."]
    assert prompts("A: 9\xa0Words.;9\nB.;\n") == ["A: 9\xa0Words.", "B."]
    with pytest.raises(Refusal, match=r"line 2: words must be a whole number such as 1500, not '1\.500'"):
        prompts("A.;1.500\n")
