"""All that migrations use of today's code, since a released migration is never edited.

What is here must follow today's rules: old text is masked as new text is, an old call is named as a new one
is, and a stored dataset has to suit today's reader. When that code moves, change only the bodies here.
"""

from collections.abc import Iterable
from typing import Any

from rollouts.analysis.activity import activity_of
from rollouts.common import masking
from rollouts.common.errors import Refusal
from rollouts.files.table_reader import read_table
from webapp.common.cleaning import clean_text


class Masker:
    """Masks secrets, including those of these servers. Each is a name with its decrypted settings."""

    def __init__(self, servers: Iterable[tuple[str, dict[str, Any]]] = ()) -> None:
        known = (one for server in servers for one in masking.secrets_of_server(*server))
        self._masker = masking.masker().knowing(known)

    def data(self, value: Any) -> Any:
        return self._masker.data(value)

    def settings(self, value: Any) -> Any:
        return self._masker.settings(value)

    def replacements(self, text: str) -> list[tuple[int, int, str]]:
        """Return each secret's start, end and mask, in order."""
        return [(one.start, one.end, masking.mask_of(one.kind)) for one in self._masker.find(text)]


def command_and_phase(tool: str, arguments: str) -> tuple[str, str]:
    activity = activity_of(tool, arguments)
    return clean_text(activity.command), activity.phase.value


def rows_and_columns(name: str, data: bytes) -> tuple[int, list[str]] | None:
    """Return the number of a dataset's rows and the names of its columns, or None if it is refused."""
    try:
        table = read_table(name, data)
    except Refusal:
        return None
    return len(table.rows), list(table.columns)
