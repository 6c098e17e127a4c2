"""A checkpoint is a folder that plain transformers or peft loads, with the state that resuming needs."""

import json
import shutil
from pathlib import Path

import torch

from trainer.events import Assignment
from trainer.policy import Policy

MANIFEST = "turnlens.json"
FORMAT_VERSION = 1
_OPTIMIZER = "optimizer.pt"


def save_checkpoint(
    assignment: Assignment, step: int, policy: Policy, optimizer: torch.optim.Optimizer
) -> Path:
    """Written under another name and then renamed, so a folder with a step's name is always whole."""
    folder = assignment.output / f"step-{step:06d}"
    partial = folder.with_suffix(".partial")
    for adapter in getattr(policy.trained, "peft_config", {}).values():
        # A hub name loads on any machine; the cache folder that it was read from does not.
        adapter.base_model_name_or_path = str(assignment.model_folder or assignment.config.model.name)
    try:
        # Left to decide for itself, peft asks the hub whether the vocabulary was resized.
        options = {"save_embedding_layers": False} if assignment.config.model.lora_rank else {}
        policy.trained.save_pretrained(partial, **options)
        policy.tokenizer.save_pretrained(partial)
        torch.save(optimizer.state_dict(), partial / _OPTIMIZER)
        manifest = {
            "version": FORMAT_VERSION,
            "step": step,
            "config": assignment.config.model_dump(mode="json"),
        }
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        return partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def restore_optimizer(folder: Path, optimizer: torch.optim.Optimizer) -> int:
    """Returns the checkpoint's step."""
    optimizer.load_state_dict(torch.load(folder / _OPTIMIZER, map_location="cpu", weights_only=True))
    return int(json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["step"])
