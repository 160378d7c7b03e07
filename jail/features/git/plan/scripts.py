"""The files that a command line in git's settings can run. Pure.

Which word of a shell command is code cannot be known, so every word that names a file counts.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

MAX_LENGTH = 1 << 14
_MAX_QUOTING = 3
_MAX_DIRECTORIES = 4
_INTERPRETER = (
    r"(\.|source|(ba|da|z|k|fi)?sh|python[\d.]*|node|deno|bun|perl|ruby|php|lua|[gm]?awk)"
)
_WRAPPERS = ("env", "exec", "command", "nice", "nohup", "time", "xargs", "if", "then", "else", "do")
_REV_PARSE = r"(?:\$\(|`)\s*git rev-parse (--[a-z-]+)\s*[)`]"
_VARIABLE = r"\$\{(\w+)(?::?-[^}]*)?\}|\$(\w+)"
_FROM_REV_PARSE = {
    "--show-toplevel": "PWD",
    "--git-dir": "GIT_DIR",
    "--absolute-git-dir": "GIT_DIR",
    "--git-common-dir": "GIT_COMMON_DIR",
}


class Named(NamedTuple):
    path: str
    is_code: bool  # It stands where a program does, so it counts as a directory or when missing.


def named(line: str, variables: Mapping[str, str], search_path: Sequence[str]) -> Iterator[Named]:
    """`variables` has PWD, where the command starts, HOME, GIT_DIR and GIT_COMMON_DIR."""
    directories = [variables["PWD"]]
    for command in _commands(re.sub(_REV_PARSE, _as_variable, line), 0):
        words = [_expanded(word, variables) for word in command]
        for word, is_code in _roles(words):
            for directory in directories:
                yield Named(os.path.join(directory, word), is_code)
        if program := next(filter(_is_program, words), None):
            if "/" not in program:
                yield from (Named(os.path.join(entry, program), True) for entry in search_path)
            if program == "cd" and len(directories) < _MAX_DIRECTORIES:
                directories.append(os.path.join(directories[-1], words[-1]))


def _as_variable(match: re.Match[str]) -> str:
    return "${" + _FROM_REV_PARSE.get(match[1], "UNKNOWN") + "}"


def _commands(line: str, depth: int) -> Iterator[list[str]]:
    """The words of each simple command, also of those inside quotes, as for `sh -c`."""
    lexer = shlex.shlex(line.replace("\n", " ; "), posix=True, punctuation_chars="();<>|&`")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        tokens = list(lexer)
    except ValueError:
        tokens = re.findall(r"[^\s'\";|&()]+", line)
    words: list[str] = []
    for before, token in zip(["", *tokens], [*tokens, ";"], strict=True):
        if token == "{" or (token and not token.strip("();|&`")):
            yield words
            words = []
        elif token.strip("<>&") and before not in (">", ">>", "&>", ">&"):
            words.append(token)
            if depth < _MAX_QUOTING and re.search(r"[\s;|&(`]", token):
                yield from _commands(token, depth + 1)


def _expanded(word: str, variables: Mapping[str, str]) -> str:
    word = re.sub(r"^~(?=/)", "${HOME}", word.removeprefix("!"))
    return re.sub(_VARIABLE, lambda match: variables.get(match[1] or match[2], match[0]), word)


def _is_program(word: str) -> bool:
    return bool(word) and word not in _WRAPPERS and "=" not in word and not word.startswith("-")


def _roles(words: list[str]) -> Iterator[tuple[str, bool]]:
    """Each word that may be a path, and whether it stands where a program does."""
    program, awaits_script = "", False
    for before, word in zip(["", *words], words, strict=False):
        name = os.path.basename(word)
        if before == "-m" and awaits_script:  # Python looks in the current directory first.
            module = word.partition(".")[0]
            yield from ((module, True), (f"{module}.py", True))
        elif word.startswith("-") or "=" in word:
            yield word.partition("=")[2].removeprefix("!") or word, False
            continue
        elif not program and _is_program(word):
            program = word
            if "/" in word:
                yield word, True
        else:
            yield word, awaits_script and before not in ("-c", "-e")
        awaits_script = bool(re.fullmatch(_INTERPRETER, name))
