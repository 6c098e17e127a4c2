"""The programs and configs in the manual of 0.1.0, by their page and their place on it."""

import re
from pathlib import Path

_MANUAL = Path(__file__).with_name("examples").joinpath("0.1.0.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"^## (.*?)\n\n```\w+\n(.*?)^```", _MANUAL, re.DOTALL | re.MULTILINE))


def install_plugins(home):
    (home / "plugins").mkdir(mode=0o755)
    for example in ("plugins 1", "plugins 4", "plugins 5", "plugins 6", "evaluation 2"):
        (path := home / "plugins" / f"{example.replace(' ', '_')}.py").write_text(EXAMPLES[example])
        path.chmod(0o644)
