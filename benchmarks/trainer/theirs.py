"""TRL's GRPOTrainer on a workload."""

import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.trainer import workloads

_EPISODES = workloads.TASKS_PER_STEP * workloads.GROUP_SIZE


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.monotonic())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.monotonic())


def on_workload(name: str, steps: int, folder: Path, options: dict[str, Any]) -> workloads.Timings:
    workload, clock = workloads.WORKLOADS[name], Clock()
    tokens: list[float] = []

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        tokens.append(sum(map(len, completion_ids)))
        return [workloads.arbitrary_reward(messages[-1]["content"]) for messages in completions]

    system = {"role": "system", "content": workload.instructions}
    prompts = workload.prompts(steps * workloads.TASKS_PER_STEP)
    rank = workloads.LORA_RANK
    GRPOTrainer(
        workloads.MODEL,
        reward_funcs=reward,
        args=_config(steps, workload.max_new_tokens, folder, options),
        train_dataset=Dataset.from_list(
            [{"prompt": [system, {"role": "user", "content": p}]} for p in prompts]
        ),
        peft_config=LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        callbacks=[clock],
    ).train()
    return [end - start for start, end in pairwise(clock.times)], tokens


def _config(steps: int, max_new_tokens: int, folder: Path, options: dict[str, Any]) -> Any:
    return GRPOConfig(
        output_dir=str(folder),
        max_steps=steps,
        num_generations=workloads.GROUP_SIZE,
        gradient_accumulation_steps=_EPISODES // options["per_device_train_batch_size"],
        max_completion_length=max_new_tokens,
        learning_rate=workloads.LEARNING_RATE,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
