"""Policy losses, as pure functions. Every tensor is [trained tokens], and so is each result."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trainer.settings import LossSettings


@dataclass(frozen=True)
class Batch:
    logprobs: Tensor
    old_logprobs: Tensor
    """The trainer's own, from before the step's first update."""
    sampler_logprobs: Tensor
    advantages: Tensor
    turns: Tensor
    """A number from 0 that the tokens of one turn share."""
    reference_logprobs: Tensor | None = None


def clipped(batch: Batch, low: float, high: float) -> Tensor:
    """GRPO's surrogate, which DAPO and Dr. GRPO share."""
    return _pessimistic((batch.logprobs - batch.old_logprobs).exp(), batch.advantages, low, high)


def gspo(batch: Batch, low: float, high: float) -> Tensor:
    """One ratio for a whole turn: the geometric mean of its tokens'."""
    lengths = batch.turns.bincount()
    sums = batch.logprobs.new_zeros(len(lengths)).index_add(
        0, batch.turns, batch.logprobs - batch.old_logprobs
    )
    return _pessimistic((sums / lengths).exp().index_select(0, batch.turns), batch.advantages, low, high)


def cispo(batch: Batch, low: float, high: float) -> Tensor:
    """The ratio is only a weight, so a clipped token keeps its gradient."""
    ratio = (batch.logprobs - batch.old_logprobs).exp().clamp(1 - low, 1 + high)
    return -ratio.detach() * batch.advantages * batch.logprobs


def _pessimistic(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Each token's unbiased, non-negative estimate of KL(policy || reference)."""
    difference = reference_logprobs - logprobs
    return difference.expm1() - difference


@dataclass(frozen=True)
class Loss:
    surrogate: Callable[[Batch, float, float], Tensor]
    clip_low: float
    clip_high: float
    constant_length: bool = False
    """Whether the sum is divided as if every episode were the longest allowed, or by the tokens trained."""
    resample_rounds: int = 0
    kl_beta: float = 0
    mismatch_cap: float = 0

    @classmethod
    def of(cls, settings: LossSettings) -> "Loss":
        return replace(LOSSES[settings.name], **settings.model_dump(exclude={"name"}, exclude_none=True))

    def __call__(self, batch: Batch) -> Tensor:
        losses = self.surrogate(batch, self.clip_low, self.clip_high)
        if self.mismatch_cap:
            losses = losses * (batch.old_logprobs - batch.sampler_logprobs).exp().clamp(max=self.mismatch_cap)
        if self.kl_beta and batch.reference_logprobs is not None:
            losses = losses + self.kl_beta * kl_estimate(batch.logprobs, batch.reference_logprobs)
        return losses


LOSSES = {
    "grpo": Loss(clipped, 0.2, 0.2),
    "dapo": Loss(clipped, 0.2, 0.28, resample_rounds=3),
    "dr_grpo": Loss(clipped, 0.2, 0.2, constant_length=True),
    "gspo": Loss(gspo, 3e-4, 4e-4),
    "cispo": Loss(cispo, 1.0, 4.0),
}
