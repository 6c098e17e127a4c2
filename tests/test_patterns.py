import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
POSSESSIVE_GROUP = re.compile(r"[^\\]\)([*+?]|\{+[\d,]+\}+)\+")


def test_no_pattern_has_a_possessive_group():
    """Python before 3.11.5, as in Debian 12, matches `(?:x)*+` wrongly. `(?>(?:x)*)` means the same."""
    packages = ("turnlens", "rollouts", "trainer", "webapp")
    files = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    assert files
    assert [path.name for path in files if POSSESSIVE_GROUP.search(path.read_text(encoding="utf-8"))] == []
