"""Every key here is made up, and put together at run time so that no scanner takes it for a real one."""

import json
import random
import re
import string

import pytest
from pydantic import BaseModel

from rollouts.common.masking import (
    Masker,
    mask,
    mask_json,
    mask_settings,
    restore_secrets,
    secrets_of,
    shapes,
)
from rollouts.episode import (
    HIDDEN_TOKEN_ID,
    Episode,
    Group,
    Judgement,
    Message,
    Score,
    Task,
    Tokens,
    TokenSpan,
    ToolCall,
    ToolDefinition,
    Turn,
    mask_episode,
    mask_group,
)
from rollouts.formats import Entry
from rollouts.formats.importing.reader import read_file
from tests.support.branched import branched


def made_up(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


NOTES = ("FORMATS", "MANIFEST", "metadata")
HUB = "hf_" + made_up(34)
PEM = "-----BEGIN RSA {0}-----\n{1}\n{2}\nAb3=\n-----END RSA {0}-----".format(
    "PRIVATE KEY", made_up(64), made_up(63)
)
KEYS = [
    ("sk-proj-" + made_up(24), "api key"),
    ("sk-ant-api03-" + made_up(93) + "AA", "anthropic api key"),
    (HUB, "huggingface token"),
    ("ghp_" + made_up(36), "github token"),
    ("AKIA" + made_up(16, string.ascii_uppercase + "234567"), "aws access key id"),
    ("AIza" + made_up(35), "google api key"),
    ("xoxb-123456789012-" + made_up(24), "slack token"),
    ("gsk_" + made_up(52), "groq api key"),
    ("tl_" + made_up(43), "turnlens token"),
    (PEM, "private key"),
]


@pytest.mark.parametrize(("key", "kind"), KEYS, ids=[kind for _, kind in KEYS])
@pytest.mark.parametrize(
    "around", ["{}", "é 中 \ud83d it is {}.", "a\n{}\nb", "\x1b[32m{}\x1b[0m"], ids=ascii
)
def test_a_key_gives_way_to_its_kind_in_text_and_in_json(key, kind, around):
    text, expected = around.format(key), around.format(f"[secret: {kind}]")
    assert mask(text) == expected
    assert mask(expected) == expected
    in_json = json.loads(mask(json.dumps(text)))
    assert in_json.startswith(around.partition("{}")[0] + "[secret: ")
    assert key[-12:] not in in_json


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgres://u:pw@db/x", "postgres://u:[secret: password]@db/x"),
        ("redis://:p@ss:1@host:6379/0", "redis://:[secret: password]@host:6379/0"),
        (f"https://{made_up(30)}@host/a.git", "https://[secret: token]@host/a.git"),
        ("amqp://me:a/b+c@host", "amqp://me:[secret: password]@host"),
        ("A=1\nNOTES_KEY=blue-horse-42\nB=2", "A=1\nNOTES_KEY=[secret: NOTES_KEY]\nB=2"),
        ('export DB_PASSWORD="hunter2"', 'export DB_PASSWORD="[secret: DB_PASSWORD]"'),
        (f'{{"api_key": "{made_up(20)}"}}', '{"api_key": "[secret: api_key]"}'),
        (f"serve --token {made_up(20)} -v", "serve --token [secret: token] -v"),
        ("GET /a?api_key=abcdef12&b=1", "GET /a?api_key=[secret: api_key]&b=1"),
        ("-H 'Authorization: Basic bWU6cHc='", "-H 'Authorization: Basic [secret: Authorization]'"),
        (f"\x1b[31m{HUB[:3]}\x1b[m\x1b[K{HUB[3:]} a", "\x1b[31m[secret: huggingface token] a"),
        ("A=1\nDB_PASSWORD='purple&horse (42'", "A=1\nDB_PASSWORD='[secret: DB_PASSWORD]'"),
        ("DB_PASSWORD=purple&horse(42 && ls", "DB_PASSWORD=[secret: DB_PASSWORD] && ls"),
        (f"Cookie: a={made_up(20)}; b={made_up(21)}\nHost: h", "Cookie: [secret: Cookie]\nHost: h"),
        ("curl -s -u me:hunter2 http://h", "curl -s -u me:[secret: password] http://h"),
        ("psql 'host=db password=hunter2'", "psql 'host=db password=[secret: password]'"),
        (f"wandb login {made_up(40, '0123456789abcdef')}", "wandb login [secret: wandb key]"),
        (PEM[:80] + "\nand so on", "[secret: private key]\nand so on"),
    ],
)
def test_a_secret_is_known_by_what_stands_beside_it(text, expected):
    assert mask(text) == expected
    assert mask(expected) == expected


@pytest.mark.parametrize(
    "around",
    [
        'api_key: str = "{}"',
        'os.getenv("API_KEY", "{}")',
        "'api_key' => '{}'",
        'apiKey := "{}"',
        "API_KEY\t=\t{}",
        "ENV API_KEY {}",
        "machine h login me password {}",
        "<password>{}</password>",
        "Your API key: `{}`",
    ],
)
def test_a_key_is_masked_however_it_is_assigned(around):
    before, after = map(re.escape, around.split("{}"))
    assert re.fullmatch(rf"{before}\[secret: \w+\]{after}", mask(around.format(made_up(20))))


@pytest.mark.parametrize(
    "text",
    [
        "http://user:pass@example.com and http://localhost:8000/a@b and postgres://u:${PASSWORD}@db",
        "settings.configure(SECRET_KEY='test-secret-key', key=operator.itemgetter(1))",
        "token = default_token_generator.make_token(user); user.password = 'hashed123'",
        "a task-management-and-planning-tool, sk-learn-is-not-the-name-of-it, hf_hub_download",
        "OPENAI_API_KEY=$OPENAI_API_KEY\nHF_TOKEN=<your token>\nMAX_TOKENS=100000\nPWD=/srv/a",
        f"answer_key = '{made_up(20)}', commit {made_up(40, '0123456789abcdef')}",
        "docker://ubuntu:22.04@sha256:ab12 http://localhost:3000?to=bob@example.com http://h:${PORT}/@vite/a",
        "GOOGLE_APPLICATION_CREDENTIALS=service-account.json SSH_KEY=id_ed25519 TLS_KEY=certs/server.pem",
        "export API_TOKEN=`gcloud auth print-access-token`; curl -u me:$PASSWORD h; docker run -u 1000:1000",
        f'Authorization: Bearer access_token, {{"token_address": "0x{made_up(40, "0123456789abcdef")}"}}',
        f'["api_key", "{made_up(20)}"]',
        "if line == '-----BEGIN " + "PRIVATE KEY-----':",
    ],
)
def test_examples_and_code_are_left(text):
    assert mask(text) == text


def test_secret_named_settings_are_masked_however_they_are_nested():
    given = {
        "hub_token": "plain-words",
        "judge": [{"apiKey": "abc", "extra_headers": {"Authorization": "Bearer x1", "X-Api-Key": "k"}}],
        "command": ["serve", "--password", "pw", "--port", "80"],
        "env": [{"name": "WANDB_API_KEY", "value": "words"}],
        "dsn": "host=db password=pw user=me",
    }
    assert mask_settings(given) == {
        "hub_token": "[secret: hub_token]",
        "judge": [
            {
                "apiKey": "[secret: apiKey]",
                "extra_headers": {
                    "Authorization": "[secret: Authorization]",
                    "X-Api-Key": "[secret: X-Api-Key]",
                },
            }
        ],
        "command": ["serve", "--password", "[secret: password]", "--port", "80"],
        "env": [{"name": "WANDB_API_KEY", "value": "[secret: WANDB_API_KEY]"}],
        "dsn": "host=db password=[secret: password] user=me",
    }
    assert mask_settings(mask_settings(given)) == mask_settings(given)


def test_settings_that_only_sound_secret_are_left():
    given = {
        "max_new_tokens": 20,
        "eos_token": "<|im_end|>",
        "pad_token": "endoftext",
        "assistant_token": "Assistant:",
        "PWD": f"/data1/my runs/{made_up(24)}",
        "hub_token": None,
        "answer_key": made_up(20),
        "reward_fn_key": "data_source",
        "model_key": "Qwen2.5-7B-Instruct",
        "api_key_env": "OPENAI_API_KEY",
        "api_key": "EMPTY",
        "use_auth_token": True,
        "tokenizer": "gpt2",
        "token_file": "/run/token",
        "FAIL_TO_PASS": ["test_a"],
        "importance_sampling_level": "token",
    }
    assert mask_settings(given) == given


def test_a_task_may_be_about_a_password():
    grading = {"password": "swordfish", "token": "USDC", "key": "C major"}
    assert Masker().data(grading) == grading


def test_the_values_of_secret_variables_are_masked_wherever_they_stand(monkeypatch):
    monkeypatch.setenv("NOTES_KEY", 'blue "horse"\nstaple')
    monkeypatch.setenv("STORE", "postgres://me:tr0ub%40dor@db/x")
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "sometimes")
    assert mask('a blue "horse"\nstaple b') == "a [secret: NOTES_KEY] b"
    assert mask(json.dumps(['blue "horse"\nstaple'])) == '["[secret: NOTES_KEY]"]'
    assert mask("postgres sometimes wants tr0ub@dor") == "postgres sometimes wants [secret: password]"
    monkeypatch.delenv("STORE")
    assert mask("tr0ub@dor") == "tr0ub@dor"


def test_a_mask_is_not_masked_again():
    masker = Masker(secrets_of({"huggingface_password": "huggingface"}))
    assert masker.text(masker.text("huggingface")) == "[secret: huggingface_password]"


def test_json_keeps_its_numbers_and_is_untouched_without_a_secret():
    clean = b'{"reward":NaN,"text":"\\ud83d"}'
    assert mask_json(clean) == clean
    assert mask_json(b'{"reward":NaN,"config":{"password":"a"}}') == (
        b'{"reward": NaN, "config": {"password": "[secret: password]"}}'
    )


def test_masks_that_were_not_edited_get_their_secrets_back():
    original = {
        "api_key": "abc",
        "password": "old",
        "prompt": f"Use {HUB}.",
        "tools": [{"a": 1}, {"secret": "s"}],
    }
    shown = mask_settings(original)
    assert restore_secrets(shown, original) == original
    edited = shown | {"password": "new", "prompt": shown["prompt"] + " Now.", "tools": shown["tools"][1:]}
    assert restore_secrets(edited, original) == {
        "api_key": "abc",
        "password": "new",
        "prompt": f"Use {HUB}. Now.",
        "tools": [{"secret": "s"}],
    }


def test_an_episode_is_masked_in_a_copy_with_the_tokens_that_spell_the_secret():
    pieces = ["It", " is " + HUB[:2], HUB[2:20], HUB[20:] + ".", " End"]
    episode = Episode(
        messages=[Message(role="user", content="blue-horse-42")],
        turns=[Turn(index=0, tool_calls=[ToolCall(name="env", arguments="{}", result="".join(pieces))])],
        tokens=Tokens(
            ids=[1, 2, 3, 4, 5], pieces=pieces, spans=[TokenSpan(turn=0, start=3, logprobs=[-1, -2])]
        ),
        metadata={"model": {"api_key": "blue-horse-42"}},
    )
    before = episode.model_copy(deep=True)
    masked = mask_episode(episode)
    assert episode == before
    assert masked.messages[0].content == "[secret: api_key]"
    assert masked.tool_calls[0].result == "It is [secret: huggingface token]. End"
    assert masked.tokens.pieces == ["It", " is [secret: huggingface token]", "", ".", " End"]
    assert masked.tokens.ids == [1, HIDDEN_TOKEN_ID, HIDDEN_TOKEN_ID, HIDDEN_TOKEN_ID, 5]
    assert masked.tokens.spans == before.tokens.spans
    episode.tokens.pieces = []
    assert mask_episode(episode).tokens.ids == [HIDDEN_TOKEN_ID] * 5


def test_nothing_in_the_public_data_is_masked(outside_data):
    folders = [outside_data / "transcripts", outside_data / "swe_runs"]
    for path in sorted(one for folder in folders for one in folder.rglob("*.*") if one.stem not in NOTES):
        reader = read_file(path)
        assert Masker().settings(reader.about) == reader.about, path
        for entry in reader:
            if isinstance(entry, Entry):
                assert mask_episode(entry.episode, Masker()) == entry.episode, path
    for path in [*outside_data.glob("[ngh]*/*.jsonl")]:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        assert Masker().data(rows) == rows, path


def test_a_secret_is_masked_in_a_branch_and_in_an_agents_log():
    episode = branched(state={"log": f"using {HUB}"})
    episode.turns[3].branch.messages[1].content = f"Use {HUB}"
    masked = mask_episode(episode)
    assert masked.turns[3].branch.messages[1].content == "Use [secret: huggingface token]"
    assert masked.state == {"log": "using [secret: huggingface token]"}


def test_a_secret_in_an_episodes_metadata_is_masked_in_its_task_which_keeps_its_id():
    secret = "quince-58-harbour"
    task = Task(id=secret, prompt=f"Sign in with {secret}.", grading={"typed": secret})
    masked = mask_group(Group(task=task, episodes=[Episode(), Episode(metadata={"password": secret})])).task
    assert masked.prompt == "Sign in with [secret: password]."
    assert (masked.id, masked.grading) == (secret, {"typed": "[secret: password]"})


def test_a_secret_that_spans_a_branch_point_is_masked_on_each_branch():
    pieces = ["Use " + HUB[:9], " no", HUB[9:] + ".", HUB[9:20], HUB[20:] + "!"]
    branches = [{"start": 2, "after": 0}, {"start": 3, "after": 0}]
    masked = mask_episode(
        Episode(tokens=Tokens(ids=[1, 2, 3, 4, 5], pieces=pieces, branches=branches))
    ).tokens
    assert masked.pieces == ["Use [secret: huggingface token]", " no", ".", "", "!"]
    assert masked.ids == [HIDDEN_TOKEN_ID, 2, HIDDEN_TOKEN_ID, HIDDEN_TOKEN_ID, HIDDEN_TOKEN_ID]


def test_the_quick_tests_pass_over_no_secret(monkeypatch):
    rng, value = random.Random(0), made_up(48)
    names = [
        "api_key",
        "HF_TOKEN",
        "--Secret",
        "--db-pass-x",
        "password",
        "PWD",
        "Authorization",
        "credentials",
    ]
    names += ["Cookie", "?sig", "<token", 'getenv("KEY_x_TOKEN', "ENV A_SECRET", "\u212aey", "note"]
    signs = ["=", " ", ": ", '": "', '\\": \\"', '"] = "', "\t=> '", '", "', ">", ": str = ", " := ", " is "]
    values = [value, "hunter22", f"Bearer {value}", f"wandb login {made_up(40, '0123456789abcdef')}"]
    values += [f"hooks.slack.com/services/{value}", *(key for key, _ in KEYS)]
    values += ["glpat-" + made_up(20), "sk_live_" + "\u200b".join(made_up(20)), "ak_" + made_up(20)]
    starts = ["", "a ", "\\n", "é\ud83d ", "export "]
    texts = [rng.choice(starts) + name + sign + one for name in names for sign in signs for one in values]
    found = [[list(shapes.secrets_in(text, setting=one)) for one in (False, True)] for text in texts]
    for test in ("_MAY_HAVE_PREFIXED", "_MAY_HAVE_NAMED", "has_long_word"):
        monkeypatch.setattr(shapes, test, bool)
    assert found == [[list(shapes.secrets_in(text, setting=one)) for one in (False, True)] for text in texts]


def test_data_is_left_alone_exactly_when_masking_would_not_change_it():
    rng, masker, outcomes = random.Random(0), Masker([("known", "blue-horse-42")]), []
    keys = ["a", "b", "name", "value", "config", "metadata", "password", "api_keys", "token", "content"]
    leaves = ["", "word", "--token", "Password", "password", "pwd=abc", made_up(20), 123456789, None, 0.5]

    def made(depth):
        if rng.random() < 0.02:
            return rng.choice(
                [HUB, "blue-horse-42", {HUB: 1}, {f"k{n}": n for n in range(40)} | {"token": made_up(20)}]
            )
        if not depth or rng.random() < 0.3:
            return rng.choice(leaves)
        if rng.random() < 0.3:
            return [made(depth - 1) for _ in range(rng.randrange(4))]
        return {key: made(depth - 1) for key in rng.sample(keys, rng.randrange(4))}

    for value in (made(3) for _ in range(4000)):
        outcomes.append(masker.data(value) == value)
        assert masker.leaves_alone(value) == outcomes[-1], value
    assert 1000 < sum(outcomes) < 3600


def test_a_secret_is_found_in_every_text_of_an_episode():
    episode = branched(scores=[Score(name="a", value=1, judgement=Judgement(model="m", prompt="p"))])
    episode.turns[0].replies = [Message(role="user", content="Go on.")]
    episode.tools = [ToolDefinition(name="search")]

    def places(value):
        if isinstance(value, list):
            yield from (place for item in value for place in places(item))
        elif isinstance(value, BaseModel):
            for name, field in type(value).model_fields.items():
                yield from (
                    [(value, name)] if field.annotation in (str, str | None) else places(getattr(value, name))
                )

    found = list(places(episode))
    assert {type(record) for record, _ in found} == {
        Message,
        ToolDefinition,
        Turn,
        ToolCall,
        Score,
        Judgement,
    }
    for record, name in found:
        before = getattr(record, name)
        setattr(record, name, HUB)
        assert HUB not in mask_episode(episode).model_dump_json(), name
        setattr(record, name, before)
