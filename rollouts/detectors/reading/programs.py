"""What a shell script reads, writes and runs."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from rollouts.detectors.reading import patches, snippets
from rollouts.detectors.reading.effects import Change, Command, Effect, Read
from rollouts.detectors.reading.shell import Simple, commands_in, unescaped

_DEEPEST = 3
_MOST_COMMANDS = 500
_MOST_FILES = 20
"""Of one command, for a text that is written to each."""
_PREFIX = re.compile(
    r"\w+=.*|sudo|env|time|timeout|nohup|exec|xargs|then|do|else|uv|poetry|run|\d+s?|[{!$]", re.S
)
_READERS = frozenset(
    {
        "cat",
        "head",
        "tail",
        "less",
        "more",
        "nl",
        "bat",
        "jq",
        "xxd",
        "od",
        "strings",
        "base64",
        "open",
        "diff",
    }
)
_MATCHERS = frozenset({"grep", "egrep", "rg", "awk", "sed"})
_SUBSTITUTION = re.compile(
    r"(?:^|[\s;\d/$])s([/|#@,:!])((?>(?:\\.|(?!\1)[^\\])*))\1((?>(?:\\.|(?!\1)[^\\])*))", re.S
)
_INSERTION = re.compile(r"(?:\d+|\$|/[^/]*+/) ?([aic])(?:\\\n?| )?(.*)", re.DOTALL)


def effects_of(script: str, depth: int = 0) -> Iterator[Effect]:
    output = ""
    for command in islice(commands_in(script), _MOST_COMMANDS):
        words = _bare(command.words)
        stdin = command.stdin or (output if command.piped else "")
        output = _output(words, stdin)
        yield from _redirected(command, output)
        if words:
            yield Command(tuple(words))
            yield from _program(words[0], words[1:], stdin, depth)


def _bare(words: Sequence[str]) -> list[str]:
    """Without what only sets the program up."""
    start = next((n for n, word in enumerate(words) if not _PREFIX.fullmatch(word)), len(words))
    return [word.rpartition("/")[2] for word in words[start : start + 1]] + list(words[start + 1 :])


def _output(words: Sequence[str], stdin: str) -> str:
    if words and words[0] in ("echo", "printf"):
        said = [word for word in words[1:] if word not in ("-e", "-n", "%s", "%s\\n")]
        return unescaped(("\n" if words[0] == "printf" else " ").join(said))
    return stdin


def _redirected(command: Simple, output: str) -> Iterator[Effect]:
    for operator, path in command.redirects[:_MOST_FILES]:
        if operator == "<":
            yield Read(path)
        elif ">" in operator and not path.startswith("/dev/"):
            yield Change("append" if ">>" in operator else "write", path, output)


def _program(name: str, arguments: Sequence[str], stdin: str, depth: int) -> Iterator[Effect]:
    plain = [word for word in arguments if not word.startswith("-")][:_MOST_FILES]
    if (
        patch := next(filter(patches.is_patch, [stdin, *arguments]), "")
        if "patch" in name or name == "git"
        else ""
    ):
        yield from patches.changes_in(patch, "".join(plain[:1]) if name == "patch" else "")
    elif name in ("bash", "sh", "zsh") and depth < _DEEPEST:
        yield from effects_of(_after(r"-\w*c", arguments) or stdin, depth + 1)
    elif re.fullmatch(r"i?python[\d.]*|pypy3?", name):
        yield from snippets.effects_of(_after("-c", arguments) or ("" if plain else stdin))
    elif name in ("sed", "perl") and any(re.match(r"-\w*i|--in-place", word) for word in arguments):
        yield from _in_place(plain)
    elif name == "str_replace_editor" and len(plain) > 1:
        yield _editor(plain[0], plain[1], arguments)
    else:
        yield from _on_files(name, arguments, plain, stdin)


def _on_files(name: str, arguments: Sequence[str], paths: list[str], stdin: str) -> Iterator[Effect]:
    if name == "git" and paths[:1] in (["rm"], ["mv"]):
        name, *paths = paths
    if name == "tee":
        yield from (Change("append" if "-a" in arguments else "write", path, stdin) for path in paths)
    elif name in ("rm", "unlink", "truncate"):
        yield from (Change("delete", path) for path in paths)
    elif name in ("cp", "mv", "ln") and len(paths) > 1:
        yield from (Change("delete", path) if name == "mv" else Read(path) for path in paths[:-1])
        yield Change("write", paths[-1])
    elif name in _READERS or name in _MATCHERS:
        yield from map(Read, paths[name in _MATCHERS :])
    elif name == "git" and paths[:1] == ["show"]:
        yield from (Read(path.partition(":")[2]) for path in paths if ":" in path)


def _after(flag: str, arguments: Sequence[str]) -> str:
    return next((value for word, value in pairwise(arguments) if re.fullmatch(flag, word)), "")


def _editor(action: str, path: str, arguments: Sequence[str]) -> Effect:
    if action == "view":
        return Read(path)
    new, old = _after("--(file_text|new_str)", arguments), _after("--old_str", arguments)
    return Change("write" if action == "create" else "edit", path, new, old)


def _in_place(words: Sequence[str]) -> Iterator[Change]:
    words = list(filter(None, words))
    paths = [word for word in words[1:] if re.fullmatch(r"[\w./*~$-]+", word) and not word.startswith("s/")]
    edits = [edit for script in words if script not in paths for edit in _edits(script)][:_MOST_FILES]
    yield from (Change("edit", path, new, old) for path in paths for old, new in edits)


def _edits(script: str) -> list[tuple[str, str]]:
    """Old and new text. Where it goes by line numbers, the script itself stands for the old."""
    if inserted := _INSERTION.match(script):
        return [(script[: inserted.start(1)] if inserted[1] == "c" else "", unescaped(inserted[2]))]
    found = [(unescaped(old), unescaped(new)) for _, old, new in _SUBSTITUTION.findall(script)]
    return [(old, new.replace("&", old[:200], 1)) for old, new in found] or [(script, "")]
