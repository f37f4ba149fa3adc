"""Maps input files to groups, such as insurance claims, for `--group-by`."""

import os
import re

from tfedge.utils.paths import parse_path, resolve_path
from tfedge.utils.text import escape_controls

type GroupRule = int | re.Pattern[str]  # A directory depth, or a regular expression.


def parse_group_rule(text: str) -> GroupRule:
    """Parse `text` as a depth if it is an integer. Raises `ValueError` if it is invalid."""
    if re.fullmatch(r"\d+", text):
        return int(text)
    if re.fullmatch(r"(-\d+)?", text):
        raise ValueError(f"must be a depth of 0 or more, or a pattern; received {text!r}")
    try:
        return re.compile(text)
    except re.PatternError as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from error


def find_group(rule: GroupRule, name: str, root: str, member: str | None = None) -> str:
    """Return the group of a file, or of a `member` of it, for which it counts as a directory.

    Args:
        rule: A depth selects that many path components below `root`. A pattern is searched in
            the path, and selects its capture groups, or without any, the whole match.
        name: The file's path, which starts with `root`.
        root: The directory or file that the user named.
        member: A path inside the container `name`.

    Returns:
        The selected text. A file that `rule` does not match is a group of its own.
    """
    name, root = name.replace(os.sep, "/"), root.replace(os.sep, "/").rstrip("/")
    # A member's name is arbitrary text, and `..` would resolve to another group's directory.
    member_parts = escape_controls(member or "").split("/")
    path = "/".join([name, *(part for part in member_parts if part.strip("."))])
    if isinstance(rule, int):
        components = path.removeprefix(root).split("/")[1:]
        return "/".join([root, *components[:rule]]).removeprefix("./") or "/"
    match = rule.search(path)
    return (match and "/".join(filter(None, match.groups() or [match[0]]))) or name


def resolve_group(rule: GroupRule, group: str) -> str:
    """Return an identifier of `group` that is independent of the working directory."""
    return str(resolve_path(parse_path(group))) if isinstance(rule, int) else group
