"""Multi-turn GRPO, from an assignment to its last checkpoint."""

import time
from importlib.metadata import version

import torch
import transformers

import turnlens
from rollouts.credit import assign_credit
from rollouts.episode import Group
from rollouts.errors import FieldRefusal
from rollouts.metrics import summarise
from trainer.chat import Chat
from trainer.checkpoints import restore_optimizer, save_checkpoint
from trainer.collect import Collector
from trainer.events import (
    Assignment,
    CheckpointSaved,
    Emit,
    EvalDone,
    GroupsScored,
    Log,
    Progress,
    Started,
    StepDone,
)
from trainer.hub import download_model
from trainer.layouts.choice import choose_layout
from trainer.policy import load_policy
from trainer.preflight import build_environment, table_reader
from trainer.schedule import Forecast, held_out_tasks, is_due, tasks_for_step
from trainer.update import measure_kl, update


def train(assignment: Assignment, emit: Emit) -> None:
    config = assignment.config
    training = Training(assignment, emit)
    first = restore_optimizer(assignment.resume_from, training.optimizer) if assignment.resume_from else 0
    if first == 0:
        training.evaluate(0)
    for step in range(first + 1, config.steps + 1):
        training.step(step)
        if is_due(step, config.eval.every, config.steps):
            training.evaluate(step)
        # Last, so that a run which resumes from here has nothing left to do for this step.
        if is_due(step, config.checkpoints.every, config.steps):
            path = save_checkpoint(assignment, step, training.policy, training.optimizer)
            emit(CheckpointSaved(step=step, path=path))


class Training:
    def __init__(self, assignment: Assignment, emit: Emit) -> None:
        self.config = config = assignment.config
        self.emit = emit
        transformers.logging.disable_progress_bar()
        self.environment = build_environment(config, table_reader(assignment.dataset_files))
        folder = assignment.model_folder or download_model(config.model.name, emit)
        emit(Progress(activity="Loading the model", done=0, total=config.steps))
        self.policy = load_policy(config.model, folder, config.seed, assignment.resume_from)
        self.optimizer = torch.optim.AdamW(
            self.policy.parameters, config.optimizer.learning_rate, weight_decay=0
        )
        context = self.policy.context(config.sampling.max_context)
        self.layout, objection = choose_layout(self.policy.model, context)
        if objection:
            emit(Log(text=f"Shared prefixes are not computed once for this model, because {objection}."))
        self.chat = Chat(self.policy.tokenizer, self.policy.eos_ids, self.environment.final_tags)
        self.collector = Collector(config, self.environment, self.chat, self.layout, context, emit)
        self.forecast = Forecast(config)
        emit(Started(system=self._system()))

    def step(self, step: int) -> None:
        config, sampling = self.config, self.config.sampling
        self._report(f"Step {step} of {config.steps}", step - 1)
        began, computed = time.monotonic(), self.layout.tokens_computed

        tasks = tasks_for_step(self.environment.tasks("train"), step, sampling.tasks_per_step, config.seed)
        groups = [Group(task=task, step=step, policy_version=step - 1) for task in tasks]
        entropy = self.collector.fill(
            groups, sampling.group_size, sampling.temperature, f"{config.seed}/{step}"
        )
        for group in groups:
            assign_credit(group, config.credit)
        self.emit(GroupsScored(groups=groups))
        metrics = summarise(groups, config.limits) | update(self.layout, self.optimizer, groups, config)
        if config.optimizer.track_kl and config.model.lora_rank:
            with self.policy.trained.disable_adapter():
                metrics |= measure_kl(self.layout, groups, config)

        seconds = time.monotonic() - began
        self.forecast.step_seconds.append(seconds)
        metrics |= {"entropy": entropy, "computed_tokens": self.layout.tokens_computed - computed}
        self.emit(StepDone(step=step, seconds=seconds, metrics=metrics))

    def evaluate(self, step: int) -> None:
        """The same tasks, temperature and random draws every time, so only the policy differs."""
        config, began = self.config, time.monotonic()
        groups = [
            Group(
                task=task, step=step, policy_version=step, split="eval", trained=False, skip_reason="held out"
            )
            for task in held_out_tasks(self.environment.tasks("eval"), config.eval.tasks)
        ]
        width = config.sampling.parallel_episodes
        for start in range(0, len(groups), width):
            self._report(
                f"Evaluating held-out tasks: {start} of {len(groups)}", step, 1 - start / len(groups)
            )
            batch = groups[start : start + width]
            self.collector.fill(batch, 1, config.eval.temperature, f"{config.seed}/eval")
            self.emit(GroupsScored(groups=batch))
        if not any(episode.turns for group in groups for episode in group.episodes):
            raise FieldRefusal({"sampling.max_context": "no held-out task's prompt fits in the context"})
        seconds = time.monotonic() - began
        self.forecast.eval_seconds.append(seconds)
        metrics = summarise(groups, config.limits)
        self.emit(EvalDone(step=step, seconds=seconds, episodes=len(groups), metrics=metrics))

    def _report(self, activity: str, steps_done: int, evaluating: float = 0) -> None:
        left = self.forecast.seconds_left(steps_done, evaluating)
        self.emit(Progress(activity=activity, done=steps_done, total=self.config.steps, seconds_left=left))

    def _system(self) -> dict[str, str]:
        model = self.policy.model
        return {
            "device": str(model.device),
            "dtype": str(model.dtype).removeprefix("torch."),
            "layout": self.layout.name,
            "dialect": self.chat.dialect.name,
            "turnlens": turnlens.__version__,
            **{name: version(name) for name in ("torch", "transformers", "peft")},
        }
