"""Loads the model that is trained."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollouts.errors import FieldRefusal
from trainer.config import ModelSettings
from trainer.onednn import use_onednn


@dataclass(frozen=True)
class Policy:
    model: Any
    """The transformers model, with any adapter's layers inside it."""
    trained: Any
    """What a checkpoint saves: the peft wrapper, or the model itself."""
    tokenizer: Any

    @property
    def parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    @property
    def eos_ids(self) -> list[int]:
        eos = self.model.generation_config.eos_token_id
        return [eos] if isinstance(eos, int) else list(eos or ())

    def context(self, wanted: int) -> int:
        """The longest episode allowed."""
        return min(wanted, getattr(self.model.config.get_text_config(), "max_position_embeddings", wanted))


def load_policy(settings: ModelSettings, folder: Path, seed: int, checkpoint: Path | None = None) -> Policy:
    device = _device(settings)
    weights = checkpoint if checkpoint and not settings.lora_rank else folder
    model: Any = AutoModelForCausalLM.from_pretrained(
        weights, dtype=_dtype(settings, device), use_safetensors=True, trust_remote_code=False
    )
    trained = _with_adapter(model, settings, seed, checkpoint) if settings.lora_rank else model
    # Always in eval mode: dropout would make the trained logprobs differ from the sampled ones.
    trained.to(device).eval()
    use_onednn(model)
    return Policy(model, trained, AutoTokenizer.from_pretrained(folder, trust_remote_code=False))


def _with_adapter(model: Any, settings: ModelSettings, seed: int, checkpoint: Path | None) -> Any:
    if checkpoint:
        return PeftModel.from_pretrained(model, checkpoint, is_trainable=True)
    torch.manual_seed(seed)
    rank = settings.lora_rank
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, config)


def _device(settings: ModelSettings) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if settings.device == "auto":
        return next(name for name, there in present.items() if there)
    if not present[settings.device]:
        raise FieldRefusal({"model.device": f"torch finds no {settings.device} device on this machine"})
    return settings.device


def _dtype(settings: ModelSettings, device: str) -> torch.dtype:
    if settings.dtype == "auto":
        # Adapters stay in float32 on top of it. Small updates to full bfloat16 weights would round away.
        half = device == "cuda" and settings.lora_rank > 0 and torch.cuda.is_bf16_supported()
        return torch.bfloat16 if half else torch.float32
    return torch.bfloat16 if settings.dtype == "bfloat16" else torch.float32
