"""The launch form, made from `RunConfig` and from the settings of whatever is registered."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from django import forms
from django.core.files.uploadedfile import UploadedFile
from django.http import QueryDict

from rollouts import registry
from rollouts.errors import FieldRefusal
from rollouts.settings import Settings
from trainer import presets
from trainer.config import RunConfig
from webapp.runs.configs import flatten
from webapp.runs.fields import NumbersField, TablesField, field_for

UPLOAD_SUFFIX = ":upload"
_NOT_SETTINGS = {"csrfmiddlewaretoken", "name", "experiment", "environment.name"}
_SELDOM_USED = {"warm_up", "curriculum", "thinking", "vllm", "parallel", "mix"}
_MIX_HELP = (
    "Further environments, as TOML: a table for each, with a weight against 1 for the run's own. Such as "
    '[sums], then weight = 0.5, environment.name = "math" and rewards.math_answer = {}, a line each.'
)


@dataclass
class Section:
    title: str
    description: str = ""
    switch: forms.BoundField | None = None
    fields: list[forms.BoundField] = field(default_factory=list)

    @property
    def folded(self) -> bool:
        """Never over an error, or a value that is not the default."""
        in_use = (
            one.errors or _text(one, one.value()) != _text(one, one.field.initial) for one in self.fields
        )
        return self.title in _SELDOM_USED and not any(in_use)


def _text(bound: forms.BoundField, value: Any) -> str:
    return str(bound.field.prepare_value(value))


class LaunchForm(forms.Form):
    """Fields are named by their dotted path in the config."""

    name = forms.CharField(required=False, help_text="Left empty, one is made up.")
    experiment = forms.CharField(required=False, help_text="Runs with the same one are listed together.")

    def __init__(self, config: RunConfig, datasets: list[str], data: QueryDict | None = None) -> None:
        values = config.model_dump()
        initial = {"mix": values.pop("mix"), **dict(flatten(values))}
        super().__init__(data, initial=initial, auto_id="%s", use_required_attribute=False)
        self._environment = config.environment.name
        # A preset may name a file that has yet to be uploaded. Left out, another would be chosen unnoticed.
        self._datasets = [*datasets, *sorted(config.dataset_names() - set(datasets))]
        self.run = Section("Run", fields=[self["name"], self["experiment"], *self._add("", RunConfig)])
        self.environment = self._section(self._environment, "environment.", type(config.environment))
        self.rewards = [self._reward(name, name in config.rewards) for name in registry.names("reward")]
        self.sections = [
            self._section(name, f"{name}.", type(value))
            for name, value in config
            if isinstance(value, Settings) and name != "environment"
        ]
        self.fields["mix"] = TablesField(
            required=False, initial={}, label="environments", help_text=_MIX_HELP
        )
        self.sections.append(Section("mix", fields=[self["mix"]]))

    def clean(self) -> None:
        for key in sorted(self.data.keys() - self.fields.keys() - _NOT_SETTINGS):
            if not key.endswith(UPLOAD_SUFFIX):
                self.add_error(None, f"{key}: unknown key")

    def values(self) -> dict[str, Any]:
        """The config, as plain data."""
        flat = {"environment.name": self._environment, "rewards": {}}
        for key, value in self.cleaned_data.items():
            section, _, rest = key.partition(".")
            reward, _, setting = rest.partition(".")
            off = section == "rewards" and not (setting and self.cleaned_data.get(f"rewards.{reward}"))
            if key not in _NOT_SETTINGS and not off:
                flat[key] = value
        return presets.override({}, flat)

    def refuse(self, refusal: FieldRefusal) -> None:
        for key, message in refusal.problems.items():
            holder = next((name for name in ("mix", *self._lists()) if key.startswith(f"{name}.")), None)
            if holder:
                self.add_error(
                    holder, f"{key.removeprefix('mix.')}: {message}" if holder == "mix" else message
                )
            elif key not in self.fields:
                self.add_error(None, f"{key}: {message}")
            elif not self.has_error(key):
                self.add_error(key, message)

    def _lists(self) -> list[str]:
        return [name for name, one in self.fields.items() if isinstance(one, NumbersField)]

    def _section(self, title: str, prefix: str, settings: type[Settings]) -> Section:
        return Section(title, inspect.cleandoc(settings.__doc__ or ""), fields=self._add(prefix, settings))

    def _reward(self, name: str, used: bool) -> Section:
        self.fields[f"rewards.{name}"] = forms.BooleanField(required=False, initial=used, label=name)
        section = self._section(name, f"rewards.{name}.", registry.load("reward", name))
        section.switch = self[f"rewards.{name}"]
        return section

    def _add(self, prefix: str, settings: type[Settings]) -> list[forms.BoundField]:
        added = []
        for name, info in settings.model_fields.items():
            if prefix + name in _NOT_SETTINGS or (made := field_for(info, self._datasets)) is None:
                continue
            made.label, made.help_text = name.replace("_", " "), info.description or ""
            made.initial = None if info.is_required() else info.default
            # A reward that is switched off may be left incomplete.
            made.required &= not prefix.startswith("rewards.")
            self.fields[prefix + name] = made
            added.append(self[prefix + name])
        return added


def uploads_of(files: Mapping[str, Any]) -> Iterator[tuple[str, "UploadedFile[bytes]"]]:
    """Each uploaded file, with the name of the dataset field that it is for."""
    return (
        (key.removesuffix(UPLOAD_SUFFIX), file) for key, file in files.items() if key.endswith(UPLOAD_SUFFIX)
    )
