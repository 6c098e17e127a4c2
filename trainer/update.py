"""One optimiser step on a batch of credited groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rollouts.episode import Group, Tokens
from trainer.config import RunConfig
from trainer.failures import Diverged
from trainer.layouts import Layout
from trainer.losses import grpo_loss, kl_estimate


@dataclass(frozen=True)
class Sample:
    tokens: Tokens
    advantages: list[float]
    """One for each sampled token."""


def samples_of(groups: Sequence[Group]) -> list[Sample]:
    samples = []
    for episode in (episode for group in groups if group.trained for episode in group.episodes):
        if episode.tokens and episode.advantages:
            by_turn = {advantage.turn: advantage.value for advantage in episode.advantages}
            advantages = [by_turn[span.turn] for span in episode.tokens.spans for _ in span.logprobs]
            samples.append(Sample(episode.tokens, advantages))
    return samples


def backward(layout: Layout, samples: Sequence[Sample], temperature: float, budget: int) -> dict[str, float]:
    """Accumulate the gradient of the mean loss over all trained tokens, however they are batched."""
    count = sum(len(sample.advantages) for sample in samples)
    loss = mismatch = 0.0
    for indices in layout.micro_batches([sample.tokens for sample in samples], budget):
        batch = [samples[index] for index in indices]
        logprobs = torch.cat(layout.logprobs([sample.tokens for sample in batch], temperature))
        advantages = logprobs.new_tensor([value for sample in batch for value in sample.advantages])
        # There is one update for each batch, so the old policy is this one.
        part = grpo_loss(logprobs, logprobs.detach(), advantages).sum() / count
        part.backward()
        loss += part.item()
        sampled = [value for sample in batch for value in sample.tokens.logprobs]
        mismatch += (logprobs.detach() - logprobs.new_tensor(sampled)).abs().sum().item() / count
    return {"loss": loss, "sampler_mismatch": mismatch, "trained_tokens": count}


def update(
    layout: Layout, optimizer: torch.optim.Optimizer, groups: Sequence[Group], config: RunConfig
) -> dict[str, float]:
    samples = samples_of(groups)
    if not samples:
        return {"trained_tokens": 0}
    metrics = backward(layout, samples, config.sampling.temperature, config.optimizer.micro_batch_tokens)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(parameters, config.optimizer.max_grad_norm).item()
    # Checked before the step, so that no checkpoint ever holds a NaN from it.
    for name, value in (("loss", metrics["loss"]), ("gradient norm", norm)):
        if not math.isfinite(value):
            raise Diverged(f"the {name} is {'NaN' if math.isnan(value) else 'infinite'}")
    optimizer.step()
    optimizer.zero_grad()
    return metrics | {"grad_norm": norm}


@torch.no_grad()
def measure_kl(layout: Layout, groups: Sequence[Group], config: RunConfig) -> dict[str, float]:
    """KL per token of the policy that sampled these groups, with the model as it now stands as reference."""
    played = [episode.tokens for group in groups for episode in group.episodes if episode.tokens]
    played = [tokens for tokens in played if tokens.spans]
    terms = []
    for indices in layout.micro_batches(played, config.optimizer.micro_batch_tokens):
        batch = [played[index] for index in indices]
        reference = torch.cat(layout.logprobs(batch, config.sampling.temperature))
        sampled = reference.new_tensor([value for tokens in batch for value in tokens.logprobs])
        terms.append(kl_estimate(sampled, reference))
    return {"kl": torch.cat(terms).mean().item()} if terms else {}
