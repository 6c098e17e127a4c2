"""Frozen float32 linear layers through oneDNN.

torch sends them to MKL, which on AMD processors leaves the widest vector instructions unused: oneDNN does
the same products about twice as fast there. They are most of a CPU step's time.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor


def use_onednn(model: torch.nn.Module) -> None:
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (on_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and all(map(_frozen_float32_on_cpu, layer.parameters())):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


@contextlib.contextmanager
def packed_for_sampling(model: torch.nn.Module) -> Iterator[None]:
    """Inside the block, each such layer is one product, with a copy of its weight that has the adapter added.

    With the few rows of one token for each episode, laying the weight out anew in every call and the
    adapter's own small products take longer than the product itself.
    """
    adapted = [layer for layer in model.modules() if isinstance(layer, lora.Linear)]
    layers = [layer for layer in adapted if _uses_onednn(layer.base_layer)]
    for layer in layers:
        with torch.no_grad():
            weight = torch.ops.mkldnn._reorder_linear_weight(
                layer.weight + layer.get_delta_weight("default"), 32
            )
        layer.forward = partial(_linear, weight=weight, bias=layer.bias)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _uses_onednn(layer: torch.nn.Module) -> bool:
    return getattr(layer.forward, "func", None) is _forward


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
