"""Logs a run of TRL's `GRPOTrainer`: `watch(trainer)` before `trainer.train()`."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from turnlens.client import ChatEpisode, Client

__all__ = ["watch"]

logger = logging.getLogger("turnlens")

_TASK_COLUMNS = ("task_id", "id", "example_id", "problem_id")
_SETTINGS = (
    "learning_rate",
    "beta",
    "epsilon",
    "epsilon_high",
    "loss_type",
    "scale_rewards",
    "temperature",
    "seed",
    "num_generations",
    "num_iterations",
    "max_completion_length",
    "max_steps",
    "multi_objective_aggregation",
)
"""Named one by one, since the whole config can hold a token for the hub."""


def watch(trainer: Any, name: str = "", **options: Any) -> None:
    """The `options` are those of `Client`. A reward function of weight 0 is logged as a metric."""
    watcher = _Watcher(trainer, name, options)
    trainer._calculate_rewards = watcher.scoring(trainer._calculate_rewards)
    trainer._generate_and_score_completions = watcher.playing(trainer._generate_and_score_completions)
    trainer.train = watcher.training(trainer.train)
    trainer.add_callback(watcher)


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.warning("turnlens: a batch of TRL's could not be logged", exc_info=True)


class _Watcher:
    """TRL's callbacks see no completions and no crash, so some of its methods are wrapped too."""

    def __init__(self, trainer: Any, name: str, options: dict[str, Any]) -> None:
        self._trainer, self._name, self._options = trainer, name, options
        self._client: Client | None = None
        self._scored: tuple[Any, ...] = ()
        self._began = time.monotonic()
        self._training = False

    def __getattr__(self, event: str) -> Callable[..., None]:
        """The events that it has no use for. Subclassing the callback would import torch."""
        if event.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(event)

    def training(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def train(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except BaseException:
                self._close(failed=True)
                raise

        return train

    def scoring(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def score(*args: Any, **kwargs: Any) -> Any:
            rewards = original(*args, **kwargs)
            self._scored = (rewards, *args, *kwargs.values())
            return rewards

        return score

    def playing(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def play(*args: Any, **kwargs: Any) -> Any:
            output = original(*args, **kwargs)
            with _harmless():
                self._log_groups(output)
            return output

        return play

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training = True
        self._open(resumed_from=state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._client:
            self._client.log_step(state.global_step, seconds=time.monotonic() - self._began)
        if self._obey():
            control.should_training_stop = control.should_save = True

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        """Under a prefix: TRL's are means since its last log, and ours are of one step."""
        if self._client and "train_runtime" not in logs:
            split: Any = "eval" if "eval_runtime" in logs else "train"
            named = {f"trl/{name.removeprefix('eval_')}": value for name, value in logs.items()}
            self._client.log_step(state.global_step, named, split=split)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close(failed=False)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._training:
            self._close(failed=False)

    def _close(self, *, failed: bool) -> None:
        self._training = False
        if self._client:
            self._client.close(failed=failed)
            self._client = None

    def _open(self, resumed_from: int | None = None) -> None:
        """An evaluation before or after the training goes to the same run."""
        trainer = self._trainer
        if self._client is None and trainer.accelerator.is_main_process:
            config = {key: getattr(trainer.args, key, None) for key in _SETTINGS}
            config["model"] = getattr(trainer.model, "name_or_path", "")
            name = self._name or trainer.args.run_name or ""
            self._client = Client(name, **{"config": config, "resumed_from": resumed_from, **self._options})
            self._options["key"] = str(self._client.id)

    def _obey(self) -> bool:
        """Waits out a pause. Whether to stop, which every rank has to agree on."""
        while True:
            wanted = self._client.controls if self._client else None
            pause, cancel = _gathered([(bool(wanted and wanted.pause), bool(wanted and wanted.cancel))])[0]
            if cancel or not pause:
                return bool(cancel)
            time.sleep(1)

    def _log_groups(self, output: Mapping[str, Any]) -> None:
        trainer, (rewards, *played), self._scored = self._trainer, self._scored, ()
        rows = _gathered(list(self._rows(*played[:4], output["advantages"].tolist())))
        self._open()
        if self._client is None:
            return
        training, done = trainer.model.training, trainer.state.global_step
        size = trainer.num_generations if training else trainer.num_generations_eval
        for (episode, _), values in zip(rows, rewards.tolist(), strict=True):
            self._pay(episode, values)
        for start in range(0, len(rows), size):
            row = rows[start][1]
            self._client.log_group(
                [episode for episode, _ in rows[start : start + size]],
                step=done + 1 if training else done,
                split="train" if training else "eval",
                task=next((row[key] for key in _TASK_COLUMNS if key in row), None),
                grading=row,
                policy_version=done,
            )

    def _rows(self, *columns: Any) -> Iterator[tuple[ChatEpisode, dict[str, Any]]]:
        """This rank's episodes, each with the plain columns of its row in the dataset."""
        tools, limit = self._tools(), self._trainer.args.max_completion_length
        tokenizer = getattr(self._trainer.processing_class, "tokenizer", self._trainer.processing_class)
        for row, prompt, completion, ids, advantage in zip(*columns, strict=True):
            opening = _messages(prompt, "user")
            cut = (
                limit
                and len(ids) >= limit
                and ids[-1] not in (tokenizer.eos_token_id, tokenizer.pad_token_id)
            )
            episode = ChatEpisode(
                messages=[*opening, *_messages(completion, "assistant")],
                opening=len(opening),
                tools=tools,
                advantage=advantage,
                stop_reason="token_limit" if cut else "completed",
            )
            plain = {key: value for key, value in row.items() if isinstance(value, str | int | float)}
            yield episode, {key: value for key, value in plain.items() if key != "prompt"}

    def _tools(self) -> list[dict[str, Any]]:
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            return [get_json_schema(tool) for tool in getattr(self._trainer, "tools", None) or ()]
        except Exception:
            return []

    def _pay(self, episode: ChatEpisode, values: list[float]) -> None:
        """TRL holds NaN where a function returned None, which means that it does not apply."""
        names = _distinct(self._trainer.reward_func_names)
        scores = {name: None if math.isnan(one) else one for name, one in zip(names, values, strict=True)}
        weights = dict(zip(names, self._trainer.reward_weights.tolist(), strict=True))
        unpaid = {name for name, weight in weights.items() if not weight}
        paid = {name: value for name, value in scores.items() if name not in unpaid}
        episode.reward = paid if any(value is not None for value in paid.values()) else None
        episode.weights = weights
        episode.metrics = {name: value for name, value in scores.items() if name in unpaid}


def _distinct(names: list[str]) -> list[str]:
    """Two lambdas have the same name."""
    return [f"{name} {n + 1}" if names.count(name) > 1 else name for n, name in enumerate(names)]


def _messages(value: Any, role: str) -> list[Any]:
    return [{"role": role, "content": value}] if isinstance(value, str) else list(value)


def _gathered(items: list[Any]) -> list[Any]:
    """Every rank's, in order. A group can lie across ranks."""
    from accelerate.utils import gather_object

    return list(gather_object(items))
