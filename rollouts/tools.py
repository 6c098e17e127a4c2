"""Typed Python functions as tools, and what happens when a model calls one."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from rollouts.episode import ToolDefinition
from rollouts.errors import FieldRefusal


class ToolError(Exception):
    """The call was wrong. The message goes back to the model, and the episode goes on."""


class ToolUnavailable(Exception):
    """The tool broke through no fault of the policy. The episode ends, and gets no score."""


class Tool:
    """A function whose signature and docstring describe it to the model."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self._arguments = _arguments_model(function)
        self.definition = _define(function, self._arguments)

    def __call__(self, arguments: Mapping[str, Any]) -> str:
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            raise ToolError(f"bad arguments: {FieldRefusal.of(error)}") from error
        try:
            result = self._function(**dict(checked))
        except (ToolError, ToolUnavailable):
            raise
        except Exception as error:
            # The policy's arguments most likely caused this. Left unscored, it would learn to cause it.
            raise ToolError(f"{type(error).__name__}: {error}") from error
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def _arguments_model(function: Callable[..., object]) -> type[BaseModel]:
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in hints:
            raise TypeError(f"tool {function.__name__}: parameter {name} needs a type annotation")
        fields[name] = (hints[name], ... if parameter.default is parameter.empty else parameter.default)
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return create_model(function.__name__, __config__=config, **fields)


def _define(function: Callable[..., object], arguments: type[BaseModel]) -> ToolDefinition:
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    described = {parameter.arg_name: parameter.description for parameter in docstring.params}
    schema = arguments.model_json_schema()
    # Titles repeat the names, and every token of the schema is paid for in each prompt.
    del schema["title"], schema["additionalProperties"]
    for name, parameter in schema["properties"].items():
        parameter.pop("title", None)
        parameter.setdefault("description", described.get(name) or "")
    description = (docstring.description or "").strip()
    return ToolDefinition(name=function.__name__, description=description, parameters=schema)


def parameters_of(tool: ToolDefinition) -> dict[str, dict[str, Any]]:
    """Each parameter's JSON Schema, by name."""
    properties: Any = tool.parameters.get("properties", {})
    return dict(properties)


def text_parameter(tool: ToolDefinition) -> str | None:
    """Its name, if the tool takes one string and nothing else."""
    parameters = parameters_of(tool)
    if [schema.get("type") for schema in parameters.values()] == ["string"]:
        return next(iter(parameters))
    return None
