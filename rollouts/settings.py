"""The base of everything that a user configures."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """Typed settings. A field's docstring becomes its help text in the launch form."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, strict=True
    )

    def datasets(self) -> dict[str, str]:
        """The dataset that each dataset field names, for those that are set."""
        fields = type(self).model_fields
        names = {key: getattr(self, key) for key, field in fields.items() if DATASET in field.metadata}
        return {key: name for key, name in names.items() if name}


DATASET = object()
"""Marks a field that names a dataset, so that forms offer uploads for it and workers fetch it."""

DatasetName = Annotated[str, Field(min_length=1), DATASET]
OptionalDatasetName = Annotated[str, DATASET]

PROSE = object()
"""Marks text that may have several lines, so that forms keep them."""

Prose = Annotated[str, PROSE]
