"""Attention on a CPU that does not copy the keys and values for each query head.

Under a mask transformers makes those copies, which CUDA's fast kernels need. Over a whole tree's cache they
take longer than the attention does.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

_NAME = "grouped_sdpa"
_USUAL = AttentionInterface()["sdpa"]


def use_grouped_attention(model: Any) -> None:
    if model.device.type == "cpu" and model.config._attn_implementation == "sdpa":
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
        if model.is_backend_compatible():
            model.set_attn_implementation(_NAME)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    unusual = any(options.get(name) is not None for name in ("softcap", "position_bias"))
    if attention_mask is None or unusual:
        return _USUAL(module, query, key, value, attention_mask, **options)
    attended = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attention_mask, scale=options.get("scaling"), enable_gqa=True
    )
    return attended.transpose(1, 2).contiguous(), None
