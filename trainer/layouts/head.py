"""From hidden states to logprobs, without ever holding the whole vocabulary's logits for many positions."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 128
"""Positions whose logits exist at one time."""


def logprobs_of(head: torch.nn.Module, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """[positions], from [positions, width] and [positions]."""
    chunks = zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True)
    if hidden.requires_grad and not any(weight.requires_grad for weight in head.parameters()):
        return torch.cat([_with_slope(head, *chunk, temperature) for chunk in chunks])
    # Each chunk's logits are dropped, and computed again in the backward pass.
    return torch.cat([checkpoint(_plain, head, *chunk, temperature, use_reentrant=False) for chunk in chunks])


def _plain(head: torch.nn.Module, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    logits: Tensor = head(hidden).float() / temperature
    return logits.log_softmax(-1).gather(-1, targets[:, None])[:, 0]


def _with_slope(head: torch.nn.Module, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Under a frozen head a logprob depends on its own hidden state alone. Its gradient is taken at once,
    and is all that the backward pass needs, so the logits are computed only once."""
    apart = hidden.detach().requires_grad_()
    logits = head(apart)
    with torch.no_grad():
        everything = logits.float().div_(temperature).log_softmax(-1)
        logprobs = everything.gather(-1, targets[:, None])[:, 0]
        # The softmax less the one-hot target is the gradient of minus the logprob.
        everything.exp_().scatter_(-1, targets[:, None], logprobs.expm1()[:, None])
    (slope,) = torch.autograd.grad(logits, apart, everything.to(logits.dtype))
    result: Tensor = logprobs - ((hidden - apart.detach()).float() * slope).sum(-1) / temperature
    return result
