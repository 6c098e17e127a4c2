"""Frozen float32 linear layers through oneDNN.

torch sends them to MKL, which on AMD processors leaves the widest vector instructions unused: oneDNN does
the same products about twice as fast there. They are most of a CPU step's time.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def use_onednn(model: torch.nn.Module) -> None:
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (on_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and all(map(_frozen_float32_on_cpu, layer.parameters())):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _frozen_float32_on_cpu(parameter: Tensor) -> bool:
    return parameter.is_cpu and parameter.dtype == torch.float32 and not parameter.requires_grad


def _forward(layer: torch.nn.Linear, inputs: Tensor) -> Any:
    return _FrozenLinear.apply(inputs, layer.weight, layer.bias)  # type: ignore[no-untyped-call]


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.weight = weight
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _linear(gradients[0], ctx.weight.t(), None), None, None
