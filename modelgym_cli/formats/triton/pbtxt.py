"""Writes and reads protobuf's text form without Triton's schema, which comes only with its client."""

from collections.abc import Iterable
from typing import Any

from google.protobuf.text_format import ParseError, Tokenizer

Message = dict[str, list[Any]]
"""Each field's values, in order. A value is a string, a number or an enum as written, or another message."""

_CLOSERS = {"{": "}", "<": ">"}


def block(name: str, lines: Iterable[str]) -> list[str]:
    """Return the lines of a field that holds a message."""
    return [f"{name} {{", *(f"  {line}" for line in lines), "}"]


def quoted(text: str) -> str:
    """Return a string in protobuf's text form, which reads any byte from three octal digits."""
    characters = []
    for byte in text.encode():
        is_plain = 32 <= byte < 127 and byte not in b'"\\'
        characters.append(chr(byte) if is_plain else f"\\{byte:03o}")
    return '"' + "".join(characters) + '"'


def parse(text: str) -> Message:
    """Read a message, or raise ValueError that says what is wrong with it."""
    try:
        return _message(Tokenizer(text.split("\n")), closer=None)
    except (ParseError, RecursionError) as error:
        raise ValueError(str(error)) from error


def _message(tokens: Tokenizer, closer: str | None) -> Message:
    fields: Message = {}
    while not (tokens.TryConsume(closer) if closer else tokens.AtEnd()):
        values = fields.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_value(tokens))
                tokens.TryConsume(",")
        else:
            values.append(_value(tokens))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return fields


def _value(tokens: Tokenizer) -> str | Message:
    token = tokens.token
    if token.startswith(("'", '"')):
        return tokens.ConsumeString()
    if token not in _CLOSERS and not token.lstrip("+-.")[:1].isalnum():
        raise ValueError(f"Expected a value, and found '{token}'.")
    tokens.NextToken()
    return _message(tokens, _CLOSERS[token]) if token in _CLOSERS else token
