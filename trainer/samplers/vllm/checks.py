"""Refuses a server that would sample from something other than the policy."""

import torch

from rollouts.episode import Tokens, TokenSpan
from rollouts.errors import FieldRefusal
from trainer.layouts import Layout
from trainer.ranks import Ranks
from trainer.samplers.vllm.replicas import Replica, Weights
from trainer.samplers.vllm.sampler import WHOLE_DISTRIBUTION, VllmSampler

_TEMPERATURE = 2.0
"""Far from 1, so that logprobs which ignore the temperature stand out."""
_TOKENS = 12
_TOLERANCE = 0.2
"""Room for bfloat16 on either side."""


@torch.no_grad()
def check_replicas(
    sampler: VllmSampler, layout: Layout, ranks: Ranks, prompt: list[int], context: int
) -> None:
    samples = {one.url: _sample(one, sampler.published[-1], prompt, context) for one in sampler.replicas}
    for url, tokens in ranks.gather(samples)[0].items():
        own = layout.logprobs([tokens], _TEMPERATURE)[0]
        if (gap := (own - own.new_tensor(tokens.logprobs)).abs().mean().item()) > _TOLERANCE:
            problem = (
                f"the logprobs of {url} are {gap:.2f} from the trainer's. It must serve the run's model, "
                "with --logprobs-mode processed_logprobs, and be restarted after a run that replaced its "
                "full weights"
            )
            raise FieldRefusal({"vllm.server": problem})


def _sample(replica: Replica, weights: Weights, prompt: list[int], context: int) -> Tokens:
    if (longest := replica.models()[0].get("max_model_len") or context) < context:
        raise FieldRefusal(
            {"sampling.max_context": f"more than the {longest} tokens that {replica.url} takes"}
        )
    settings = {"max_tokens": min(_TOKENS, context - len(prompt)), "temperature": _TEMPERATURE, "seed": 0}
    sampled = replica.complete(weights, WHOLE_DISTRIBUTION | settings | {"prompt": prompt})
    span = TokenSpan(turn=0, start=len(prompt), logprobs=[logprob for _, logprob in sampled])
    return Tokens(ids=prompt + [token for token, _ in sampled], spans=[span])
