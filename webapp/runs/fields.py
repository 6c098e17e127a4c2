"""A form field for each kind of setting. They convert types, and `RunConfig` checks."""

import re
import tomllib
from typing import Any, Literal, get_args, get_origin

from django import forms
from pydantic.fields import FieldInfo

from rollouts.settings import DATASET, PROSE
from webapp.runs.configs import as_toml


def field_for(info: FieldInfo, datasets: list[str]) -> forms.Field | None:
    """None for a section."""
    kind = info.annotation
    if DATASET in info.metadata:
        return DatasetField(datasets, optional=info.default == "")
    if PROSE in info.metadata:
        return ProseField(required=False, strip=False)
    if get_origin(kind) is Literal:
        return forms.ChoiceField(choices=[(choice, choice) for choice in get_args(kind)])
    if get_origin(kind) is list:
        return NumbersField(required=False)
    if kind is bool or kind is str:
        return forms.BooleanField(required=False) if kind is bool else forms.CharField(required=False)
    if kind in (int, int | None):
        return forms.IntegerField(required=kind is int)
    if kind in (float, float | None):
        return forms.FloatField(required=kind is float)
    return None


class DatasetField(forms.ChoiceField):
    """The template puts a file input beside it."""

    is_dataset = True

    def __init__(self, names: list[str], optional: bool) -> None:
        choices = [("", "(none)")] * optional + [(name, name) for name in names]
        super().__init__(choices=choices, required=not optional)


class ProseField(forms.CharField):
    widget = forms.Textarea(attrs={"rows": 3})

    def to_python(self, value: Any) -> str:
        """Browsers send every line break as CRLF."""
        return (super().to_python(value) or "").replace("\r\n", "\n")


class NumbersField(forms.Field):
    def prepare_value(self, value: Any) -> Any:
        return ", ".join(map(str, value)) if isinstance(value, list) else value

    def to_python(self, value: Any) -> list[int]:
        try:
            return [int(word) for word in re.findall(r"[^\s,\[\]]+", value or "")]
        except ValueError:
            raise forms.ValidationError("Enter whole numbers, such as 5, 8, 10.") from None


class TablesField(forms.Field):
    """Settings that can repeat any number of times, as TOML."""

    widget = forms.Textarea(attrs={"rows": 6, "spellcheck": "false"})

    def prepare_value(self, value: Any) -> Any:
        return as_toml(value) if isinstance(value, dict) else value

    def to_python(self, value: Any) -> dict[str, Any]:
        try:
            return tomllib.loads(value or "")
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise forms.ValidationError(f"This is not valid TOML: {error}") from error
