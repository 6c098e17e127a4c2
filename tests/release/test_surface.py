"""Holds this version to the routes, commands, config keys and names that were released. Additions pass."""

import pytest

from tests.release.surface import BREACH, LISTING, breaches, parsed, surface, written


def test_all_that_was_released_is_still_there():
    current = surface()
    assert parsed(written(current)) == current, "a name has a character that the listing cannot hold"
    broken = list(breaches(parsed(LISTING.read_text()), current))
    assert not broken, "\n".join([BREACH, *broken])


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ("GET /runs: ?limit body! kind=a|b", []),
        ("GET /runs: ?limit ?new body kind=c|b|a\nGET /new: body!", []),
        ("GET /runs: ?limit body! kind", []),
        ("GET /all-runs: ?limit body! kind=a|b", ["GET /runs is gone"]),
        ("GET /runs: body! kind=a|b", ["GET /runs: ?limit is gone"]),
        ("GET /runs: ?limit! body! kind=a|b", ["GET /runs: ?limit is newly required"]),
        ("GET /runs: ?limit ?new! body! kind=a|b", ["GET /runs: ?new is newly required"]),
        ("GET /runs: ?limit body! kind=a", ["GET /runs: kind no longer takes b"]),
        ("GET /runs: ?limit=1|2 body! kind=a|b", ["GET /runs: ?limit no longer takes any value"]),
    ],
)
def test_only_what_would_break_a_user_is_named(current, expected):
    assert list(breaches(parsed("GET /runs: ?limit body! kind=a|b"), parsed(current))) == expected
