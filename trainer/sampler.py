"""Samples one turn for a batch of episodes."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trainer.failures import Diverged
from trainer.layouts import Decoder


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    max_new_tokens: int
    rng: random.Random
    """The episode's own, so that its samples do not depend on what shares its batch."""
    is_complete: Callable[[list[int]], bool]


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    cut_off: bool = False


@torch.inference_mode()
def sample(decoder: Decoder, prompts: Mapping[int, Prompt], temperature: float) -> dict[int, Completion]:
    completions = {key: Completion() for key in prompts}
    active = {key: list(prompt.ids) for key, prompt in prompts.items()}
    while active:
        draws = [prompts[key].rng.random() for key in active]
        choices = _choose(decoder.next_logits(active), draws, temperature)
        for key, token, logprob, entropy in zip(list(active), *choices, strict=True):
            completion = completions[key]
            completion.ids.append(token)
            completion.logprobs.append(logprob)
            completion.entropies.append(entropy)
            active[key].append(token)
            if prompts[key].is_complete(completion.ids):
                del active[key]
            elif len(completion.ids) >= prompts[key].max_new_tokens:
                completion.cut_off = True
                del active[key]
    return completions


def _choose(
    logits: Tensor, draws: list[float], temperature: float
) -> tuple[list[int], list[float], list[float]]:
    """A token for each row, its logprob at this temperature, and the row's entropy."""
    logprobs = (logits.float() / (temperature or 1.0)).log_softmax(-1)
    probabilities = logprobs.exp()
    cumulative = probabilities.cumsum(-1)
    if not cumulative[:, -1].isfinite().all():
        raise Diverged("the model's logits are NaN")
    if temperature:
        # Kept below the total even after rounding to float32, so the search always lands on a token.
        points = torch.tensor(draws, device=logits.device).clamp(max=1 - 1e-6)[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, points, right=True)
    else:
        tokens = logprobs.argmax(-1, keepdim=True)
    entropies = -(probabilities * logprobs).nansum(-1)
    return tokens[:, 0].tolist(), logprobs.gather(-1, tokens)[:, 0].tolist(), entropies.tolist()
