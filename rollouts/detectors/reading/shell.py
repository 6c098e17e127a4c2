"""Splits a script into simple commands.

`shlex` alone knows nothing of here-documents, takes a quoted `>` for a redirection, and refuses a script that
was cut short.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""(?P<skip>[ \t\r]++|\\\n|\#[^\n]*+|\d?>&[\d-])
      | (?P<redirect>[\d&]?>[>|]?|<<<|<<-?|<)
      | (?P<end>\|\||&&|\$\(|[|;&()`\n])
      | (?P<word>(?>(?:\$?'[^']*+'?|"(?>(?:[^"\\]++|\\.)*)"?|\\.?|\$(?!\()|[^ \t\r\n'"\\|;&()<>`$]++)+))""",
    re.VERBOSE | re.DOTALL,
)
_QUOTED = re.compile(r"""(\$?)'([^']*+)'?|"((?>(?:[^"\\]++|\\.)*))"?|\\(.)""", re.DOTALL)


@dataclass
class Simple:
    words: list[str] = field(default_factory=list)
    redirects: list[tuple[str, str]] = field(default_factory=list)
    """Each an operator and its word."""
    stdin: str = ""
    """From a here-document or a here-string."""
    piped: bool = False
    """Whether the command before feeds it."""


def commands_in(script: str) -> Iterator[Simple]:
    line, operator, at = [Simple()], "", 0
    while token := _TOKEN.match(script, at):
        at = token.end()
        if token.lastgroup == "redirect":
            operator = token[0]
        elif token.lastgroup == "word":
            _add(line[-1], operator, _unquoted(token[0]))
            operator = ""
        elif token[0] == "\n":
            at = _read_documents(line, script, at)
            yield from line
            line = [Simple()]
        elif token.lastgroup == "end":
            line.append(Simple(piped=token[0] == "|"))
    yield from line


def unescaped(text: str) -> str:
    """As `printf`, `echo -e` and `sed` read it."""
    return re.sub(r"\\(.)", lambda one: {"n": "\n", "t": "\t"}.get(one[1], one[1]), text)


def _add(command: Simple, operator: str, word: str) -> None:
    if operator == "<<<":
        command.stdin = word
    elif operator:
        command.redirects.append((operator, word))
    else:
        command.words.append(word)


def _read_documents(line: list[Simple], script: str, at: int) -> int:
    """Returns where the script goes on."""
    for command in line:
        for marker in (word for operator, word in command.redirects if operator.startswith("<<")):
            end = re.compile(rf"^[ \t]*+{re.escape(marker)}\s*?$", re.MULTILINE).search(script, at)
            command.stdin = script[at : end.start() if end else None]
            at = end.end() if end else len(script)
    return at


def _unquoted(word: str) -> str:
    def inside(part: re.Match[str]) -> str:
        dollar, single, double, escaped = part.groups()
        if double is not None:
            return re.sub(r'\\(["\\$`])', r"\1", double)
        return escaped or (unescaped(single) if dollar else single)

    return _QUOTED.sub(inside, word)
