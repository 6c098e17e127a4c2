"""What the recipes need of the trainer."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollouts.environments.servers import EnvironmentServer
from rollouts.llm.endpoints import Prompt
from rollouts.recipes.agentgym_server import Server
from tests.support.training import Trained
from trainer.config import RunConfig, presets
from trainer.judges.local import LocalJudge
from trainer.loop import train
from trainer.process.events import Assignment, Services


def test_a_served_environment_follows_the_turn_schedule_and_no_observation_is_trained(tiny_model, tmp_path):
    small = {"steps": 2, "eval.tasks": 1, "sampling.tasks_per_step": 1, "sampling.group_size": 3}
    schedule = {"curriculum.turns": [1, 3], "curriculum.stage_steps": 1, "limits.max_turns": 3}
    config = RunConfig.parse(
        presets.override(presets.load("agentgym"), small | schedule | {"environment.server": "lab"})
    )
    events = Trained()
    with Server() as server:
        usual = server.answer
        server.answer = lambda route, body: (
            {} if (route, body.get("id")) == ("/reset", 2) else usual(route, body)
        )
        services = Services(environment_servers={"lab": EnvironmentServer(url=server.start())})
        assignment = Assignment(config=config, output=tmp_path, model_folder=tiny_model, services=services)
        train(assignment, events.append, lambda: False, list)
        server.shutdown()
    # Games start side by side, so any of them may be the one that fails.
    turns = [sorted(len(one.turns) for one in events.episodes(step)) for step in (1, 2)]
    assert turns == [[0, 1, 1], [3, 3, 3]]
    assert (events.curve("unscored"), server.games) == ([1 / 3, 0], {})
    episode = events.episodes(2)[0]
    pieces, spans = episode.tokens.pieces, episode.tokens.spans
    between = "".join(pieces[spans[0].end : spans[1].start]).removeprefix("<|im_end|>")
    assert (
        between
        == f"\n<|im_start|>user\n{episode.turns[0].replies[0].content}<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_local_judge_writes_the_list_that_greedy_decoding_does(judge_model):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(judge_model),
        AutoModelForCausalLM.from_pretrained(judge_model),
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "List."}]
    ids = tokenizer.encode(
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    )
    start = len(ids)
    ids += tokenizer.encode("1.")
    while len(ids) < start + 10:
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    reply = LocalJudge("tiny-judge", judge_model, print).ask(Prompt("Be brief.", "List.", 10))
    assert (reply.text, reply.output_tokens) == (tokenizer.decode(ids[start:]), 10)
