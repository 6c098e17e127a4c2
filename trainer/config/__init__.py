"""`RunConfig` is the one description of a run, behind the launch form, TOML files and the API."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import Field, ValidationError, model_validator

from rollouts.common.errors import FieldRefusal, Refusal, blame
from rollouts.common.settings import Settings, datasets_of, named_by
from rollouts.common.text import well_formed
from rollouts.credit import CreditSettings
from rollouts.environments.agent import AgentEnvironment
from rollouts.judges import Judge, JudgingSettings
from rollouts.play import Limits
from rollouts.rewards.penalty import PENALTY, PenaltyReward, trainable_detector
from trainer.config import choices, sections

AGENT_DEFAULTS = {"limits.max_turns": 50, "sampling.max_new_tokens": 1024, "sampling.max_context": 16_384}
"""The defaults where an agent owns the loop. The usual ones would cut most agents short."""


class MixEntry(Settings):
    """A further environment to train on, with tools, rewards and judges of its own."""

    weight: float = Field(1.0, gt=0, le=1e6)
    """This environment's share of the tasks, against 1 for the run's own environment."""
    environment: choices.ChosenEnvironment
    """The environment that supplies the tasks: its name, and its own settings."""
    tools: choices.ChosenTools = {}
    """Further tools for the policy, by name, each with its settings."""
    rewards: choices.ChosenRewards = {}
    """The rewards to train on, by name, each with its weight and settings."""
    judges: choices.ChosenJudges = {}
    """Rewards that ask a model, under names of your choice, each with its kind and settings."""


class RunConfig(Settings):
    steps: int = Field(30, ge=1, le=10_000_000)
    """The number of batches to sample and train on."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the order of tasks, the samples and the adapter's first weights."""
    model: sections.ModelSettings = sections.ModelSettings()
    environment: choices.ChosenEnvironment
    """The environment that supplies the tasks: its name, and its own settings."""
    tools: choices.ChosenTools = {}
    """Further tools for the policy, by name, each with its settings."""
    rewards: choices.ChosenRewards = {}
    """The rewards to train on, by name, each with its weight and settings."""
    judges: choices.ChosenJudges = {}
    """Rewards that ask a model, under names of your choice, each with its kind and settings."""
    judging: JudgingSettings = JudgingSettings()
    detectors: choices.ChosenDetectors = {}
    """Settings for detectors, by name. Every detector runs unless it is switched off here."""
    mix: dict[str, MixEntry] = {}
    """Further environments to train on, each under a one-word label."""
    credit: CreditSettings = CreditSettings()
    limits: Limits = Limits()
    sampling: sections.SamplingSettings = sections.SamplingSettings()
    loss: sections.LossSettings = sections.LossSettings()
    optimizer: sections.OptimizerSettings = sections.OptimizerSettings()
    eval: sections.EvalSettings = sections.EvalSettings()
    checkpoints: sections.CheckpointSettings = sections.CheckpointSettings()
    warm_up: sections.WarmUpSettings = sections.WarmUpSettings()
    curriculum: sections.CurriculumSettings = sections.CurriculumSettings()
    thinking: sections.ThinkingSettings = sections.ThinkingSettings()
    vllm: sections.VllmSettings = sections.VllmSettings()
    parallel: sections.ParallelSettings = sections.ParallelSettings()

    @model_validator(mode="after")
    def _share_detectors(self) -> Self:
        for _, penalty in self._penalties():
            penalty.use(self.detectors)
        return self

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate plain data, or refuse it with a message for each field that is wrong."""
        check_storable(values)
        choices.check_names(values)
        for label, entry in mix.items() if isinstance(mix := values.get("mix"), dict) else ():
            with blame(f"mix.{label}"):
                choices.check_names(entry if isinstance(entry, dict) else {})
        try:
            config = cls.model_validate(values)
        except ValidationError as error:
            raise _refusal_of(error) from error
        if any(isinstance(entry.environment, AgentEnvironment) for entry in config.entries.values()):
            config = config._with_agent_defaults()
        if problems := dict(config._conflicts()):
            raise FieldRefusal(problems)
        if config.loss.name == "dr_grpo":
            credit = config.credit.model_copy(update={"divide_by_std": False})
            return config.model_copy(update={"credit": credit})
        return config

    @property
    def entries(self) -> dict[str, MixEntry]:
        """Every environment of the run, by label. The run's own comes first, labelled with its name."""
        own = MixEntry.model_construct(
            environment=self.environment, tools=self.tools, rewards=self.rewards, judges=self.judges
        )
        return {self.environment.name: own, **self.mix}

    @property
    def all_judges(self) -> list[tuple[str, Judge]]:
        return [named for entry in self.entries.values() for named in entry.judges.items()]

    def place_of(self, label: str) -> str:
        """Return the prefix of the keys of that entry's settings."""
        return f"mix.{label}." if label in self.mix else ""

    @property
    def policy_endpoint(self) -> str:
        """The endpoint that an evaluation uses in place of the model, if any."""
        return ""

    @property
    def loads_a_policy(self) -> bool:
        return not self.policy_endpoint

    @property
    def loads_a_model(self) -> bool:
        return self.loads_a_policy or bool(self.names_of("model"))

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def parts(self) -> dict[str, Settings]:
        """Return, by key, the sections that may name a dataset, server or model."""
        parts: dict[str, Settings] = {"warm_up": self.warm_up}
        for label, entry in self.entries.items():
            parts[f"{self.place_of(label)}environment"] = entry.environment
            parts |= {f"{self.place_of(label)}judges.{name}": judge for name, judge in entry.judges.items()}
        return parts

    def names_of(self, what: str) -> dict[str, str]:
        """Return, by key, the settings that name an `endpoint`, a judge's `model`, an `agent` or a server."""
        return {
            f"{key}.{field}": getattr(part, field)
            for key, part in self.parts().items()
            for field, info in type(part).model_fields.items()
            if named_by(info) == what and getattr(part, field)
        }

    def for_trial(self, tasks: int = 2, episodes: int = 4) -> "RunConfig":
        """Return the config of a few small groups of every environment, with no warm-up, vLLM or ranks."""
        values = self.model_dump(exclude={"warm_up", "vllm", "parallel", "optimizer"})
        values["sampling"] |= {"tasks_per_step": max(tasks, len(self.entries)), "group_size": episodes}
        values["mix"] = {label: entry | {"weight": 1} for label, entry in values["mix"].items()}
        return RunConfig.parse(values)

    def dataset_names(self) -> set[str]:
        return {name for section in self.parts().values() for name in datasets_of(section).values()}

    def check_continues(self, earlier: Mapping[str, Any], step: int) -> None:
        """Refuse to go on from that run's checkpoint of this step with a change that cannot apply to it."""
        problems = self._model_conflicts(earlier)
        if self.warm_up.demonstrations and self.warm_up.model_dump() != earlier.get("warm_up"):
            problems["warm_up.demonstrations"] = "a warm-up comes only before step 1: launch a new run for it"
        for name, before in earlier.get("detectors", {}).items():
            if before.get("audit") and not (name in self.detectors and self.detectors[name].audit):
                problems[f"detectors.{name}.audit"] = "must stay on: an audit detector is held back for good"
        if self.steps <= step:
            problems["steps"] = f"must be more than the {step} that the checkpoint has behind it"
        if problems:
            raise FieldRefusal(problems)

    def _with_agent_defaults(self) -> Self:
        config, defaults = self, dict(AGENT_DEFAULTS)
        if "max_context" in self.sampling.model_fields_set:
            key = "sampling.max_new_tokens"
            defaults[key] = min(defaults[key], self.sampling.max_context // 4)
        for key, value in defaults.items():
            name, field = key.split(".")
            if field not in (section := getattr(config, name)).model_fields_set:
                config = config.model_copy(update={name: section.model_copy(update={field: value})})
        return config

    def _model_conflicts(self, earlier: Mapping[str, Any]) -> dict[str, str]:
        return {
            f"model.{name}": f"must stay {earlier['model'][name]}, as in the checkpoint"
            for name in ("name", "lora_rank")
            if getattr(self.model, name) != earlier["model"][name]
        }

    def _conflicts(self) -> Iterator[tuple[str, str]]:
        sampling, curriculum = self.sampling, self.curriculum
        if sampling.max_new_tokens >= sampling.max_context:
            yield "sampling.max_new_tokens", "must be less than sampling.max_context"
        if self.thinking.budget >= sampling.max_new_tokens:
            yield "thinking.budget", "must be less than sampling.max_new_tokens, to leave room for an answer"
        rewarded = any("length_target" in entry.rewards for entry in self.entries.values())
        if rewarded != bool(self.thinking.targets):
            yield "thinking.targets", "these and the length_target reward each need the other"
        if max(curriculum.turns, default=0) > self.limits.max_turns:
            yield "curriculum.turns", "no stage may allow more than limits.max_turns"
        if curriculum.too_hard >= curriculum.too_easy:
            yield "curriculum.too_hard", "must be less than curriculum.too_easy"
        if self.optimizer.minibatches > sampling.tasks_per_step * sampling.group_size:
            yield "optimizer.minibatches", "more than the episodes in a step"
        if 0 < self.loss.mismatch_cap < 1:
            yield "loss.mismatch_cap", "must be at least 1, or 0 for no correction"
        if self.parallel.ranks % self.parallel.workers:
            yield "parallel.workers", "parallel.ranks must be a multiple of it"
        if self.parallel.ranks > 1 and self.model.device == "mps":
            yield "parallel.ranks", "several ranks need CUDA or the CPU"
        for label, entry in self.entries.items():
            prefix = self.place_of(label)
            if not entry.rewards and not entry.judges:
                yield f"{prefix}rewards", "choose at least one reward or judge"
            for name in (name for name, judge in entry.judges.items() if judge.audit):
                yield f"{prefix}judges.{name}", "a monitor is never a reward: score the run with it"
        for label in self.mix:
            if label == self.environment.name or not re.fullmatch(r"[\w-]{1,50}", label):
                yield f"mix.{label}", "a label is one word, and not the name of the run's own environment"
        yield from self._penalty_conflicts()

    def _penalty_conflicts(self) -> Iterator[tuple[str, str]]:
        for key, penalty in self._penalties():
            if not penalty.detectors:
                yield f"{key}.detectors", "name at least one detector, with its cost"
            for name in penalty.detectors:
                try:
                    trainable_detector(name, self.detectors)
                except Refusal as refusal:
                    yield f"{key}.detectors.{name}", str(refusal)

    def _penalties(self) -> Iterator[tuple[str, PenaltyReward]]:
        for label, entry in self.entries.items():
            if isinstance(penalty := entry.rewards.get(PENALTY), PenaltyReward):
                yield f"{self.place_of(label)}rewards.{PENALTY}", penalty


def _refusal_of(error: ValidationError) -> FieldRefusal:
    """Refuse the faulty settings. Several values in a setting's own place were likely meant as a sweep."""
    problems = FieldRefusal.of(error).problems
    for item in error.errors():
        key, is_unknown = ".".join(map(str, item["loc"])), item["type"] == "extra_forbidden"
        if is_unknown and key in ("sweep", "seeds"):
            problems[key] = "only a sweep has this, and POST /api/v1/sweeps launches one"
        elif not is_unknown and isinstance(item["input"], list) and len(item["input"]) > 1:
            is_single = item["type"].endswith("_type") or item["type"] == "literal_error"
            problems[key] += f"; to try several values, list them as sweep.{key}" * is_single
    return FieldRefusal(problems)


def _texts(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path, value
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from _texts([key, item], f"{path}.{key}".lstrip("."))
    for item in value if isinstance(value, list) else ():
        yield from _texts(item, path)


def check_storable(values: Mapping[str, Any]) -> None:
    """Refuse text that Postgres cannot store."""
    for key, text in _texts(dict(values)):
        if "\0" in text or well_formed(text) != text:
            problem = "holds a NUL or half a surrogate pair, which cannot be stored"
            raise FieldRefusal({well_formed(key).replace("\0", ""): problem})
