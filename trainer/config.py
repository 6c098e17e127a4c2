"""`RunConfig`: the one description of a run, behind the launch form, TOML files and the API."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, SerializeAsAny, ValidationError, create_model, field_validator

from rollouts import registry
from rollouts.credit import CreditSettings
from rollouts.environments import EnvironmentSettings
from rollouts.errors import FieldRefusal, blame
from rollouts.play import Limits
from rollouts.rewards import Reward
from rollouts.settings import Settings


class ModelSettings(Settings):
    name: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1, max_length=1000)
    """A causal language model on the Hugging Face hub, or one in the server's models folder."""
    lora_rank: int = Field(16, ge=0, le=1024)
    """Rank of the adapter on every linear layer; 0 trains the full weights."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """auto takes CUDA, then MPS, then the CPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is bfloat16 for an adapter on a CUDA device that has it, and float32 otherwise."""


class SamplingSettings(Settings):
    tasks_per_step: int = Field(4, ge=1, le=100_000)
    """Groups in a step."""
    group_size: int = Field(8, ge=2, le=1024)
    """Episodes sampled for each task. Advantages compare them with each other."""
    temperature: float = Field(1.0, ge=0.01, le=10)
    """Sampling uses the whole distribution: top-p or top-k would bias the gradient."""
    max_new_tokens: int = Field(256, ge=1, le=1_000_000)
    """Tokens that the model may write in one turn."""
    max_context: int = Field(4096, ge=16, le=10_000_000)
    """Tokens in a whole episode. The model's own limit applies if it is lower."""
    parallel_episodes: int = Field(32, ge=1, le=4096)
    """Episodes sampled at once. More is faster on a GPU, and takes more memory."""


class OptimizerSettings(Settings):
    learning_rate: float = Field(1e-4, gt=0)
    """For AdamW, constant, with no weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """A larger gradient is scaled down to this norm."""
    micro_batch_tokens: int = Field(2048, ge=1)
    """Distinct tokens in one backward pass. It changes memory and speed, never the gradient."""
    track_kl: bool = True
    """With an adapter, measure KL from the base model. It costs a forward pass, and is not in the loss."""


class EvalSettings(Settings):
    every: int = Field(10, ge=1)
    """Steps between held-out evaluations. There is also one before the first step and one at the end."""
    tasks: int = Field(100, ge=1)
    """Held-out tasks, or all if there are fewer. Every evaluation uses the same ones."""
    temperature: float = Field(1.0, ge=0, le=10)
    """0 always takes the likeliest token."""


class CheckpointSettings(Settings):
    every: int = Field(10, ge=1)
    """Steps between checkpoints. There is also one at the end."""


class RunConfig(Settings):
    steps: int = Field(30, ge=1, le=10_000_000)
    """Batches to sample and train on."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the order of tasks, the samples and the adapter's first weights."""
    model: ModelSettings = ModelSettings()
    environment: SerializeAsAny[EnvironmentSettings]
    rewards: dict[str, SerializeAsAny[Reward]]
    credit: CreditSettings = CreditSettings()
    limits: Limits = Limits()
    sampling: SamplingSettings = SamplingSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    eval: EvalSettings = EvalSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "RunConfig":
        """Validate plain data, or refuse it with a message for each field that is wrong."""
        if isinstance(environment := values.get("environment"), dict):
            with blame("environment.name"):
                registry.load("environment", environment.get("name"))
        for name in rewards if isinstance(rewards := values.get("rewards"), dict) else ():
            with blame(f"rewards.{name}"):
                registry.load("reward", name)
        try:
            config = cls.model_validate(values)
        except ValidationError as error:
            raise FieldRefusal.of(error) from error
        if config.sampling.max_new_tokens >= config.sampling.max_context:
            raise FieldRefusal({"sampling.max_new_tokens": "must be less than sampling.max_context"})
        return config

    @field_validator("environment", mode="before")
    @classmethod
    def _registered_environment(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError('expected a table of settings, such as {name = "search"}')
        return registry.load("environment", value.get("name")).model_validate(value)

    @field_validator("rewards", mode="before")
    @classmethod
    def _registered_rewards(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("expected a table with the settings of each reward")
        # TOML has no null, so `false` also switches off a reward that a preset has.
        chosen = {name: settings for name, settings in value.items() if settings not in (None, False)}
        if not chosen:
            raise ValueError("choose at least one reward")
        fields: dict[str, Any] = {name: (registry.load("reward", name), ...) for name in chosen}
        return dict(create_model("Rewards", __base__=Settings, **fields).model_validate(chosen))
