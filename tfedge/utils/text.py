"""Escapes untrusted text, such as file names, for terminals and results files."""

import re

# Control characters, and the surrogates that represent undecodable bytes in a file name.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# Line and paragraph separators, and the embeddings, overrides and isolates that reorder text.
LAYOUT_CHARACTERS = re.compile(r"[\u2028-\u202e\u2066-\u2069]")


def escape_controls(text: object) -> str:
    """Escape only `CONTROL_CHARACTERS`, for text that a program reads back."""
    return CONTROL_CHARACTERS.sub(_escape_match, str(text))


def escape_unprintable(text: object) -> str:
    """Escape control and layout characters, so that `text` prints as one line and has no effect."""
    return LAYOUT_CHARACTERS.sub(_escape_match, escape_controls(text))


def _escape_match(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]
