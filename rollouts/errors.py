"""How bad input is refused."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pydantic import ValidationError


class Refusal(Exception):
    """Bad input or a bad situation, described well enough that the user needs no traceback."""


class FieldRefusal(Refusal):
    """A refusal of some settings, with one message for each dotted field name."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        self.problems = dict(problems)
        super().__init__("; ".join(f"{field}: {text}" if field else text for field, text in problems.items()))

    def under(self, prefix: str) -> "FieldRefusal":
        return FieldRefusal({f"{prefix}.{field}".strip("."): text for field, text in self.problems.items()})

    @classmethod
    def of(cls, error: ValidationError) -> "FieldRefusal":
        problems: dict[str, str] = {}
        for item in error.errors():
            field = ".".join(map(str, item["loc"]))
            message = "unknown key" if item["type"] == "extra_forbidden" else item["msg"]
            problems.setdefault(field, message.removeprefix("Value error, "))
        return cls(problems)


@contextmanager
def blame(field: str) -> Iterator[None]:
    """Attribute any refusal or validation error inside the block to this field."""
    try:
        yield
    except ValidationError as error:
        raise FieldRefusal.of(error).under(field) from error
    except FieldRefusal as refusal:
        raise refusal.under(field) from refusal
    except Refusal as refusal:
        raise FieldRefusal({field: str(refusal)}) from refusal
