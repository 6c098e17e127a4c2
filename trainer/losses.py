"""Policy losses, as pure functions of per-token tensors."""

import torch
from torch import Tensor

CLIP = 0.2


def grpo_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """The clipped surrogate of each token. Every tensor is [trained tokens]."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Each token's unbiased, non-negative estimate of KL(policy || reference)."""
    difference = reference_logprobs - logprobs
    return difference.expm1() - difference
