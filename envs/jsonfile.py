"""The records of a JSON file, one at a time and with their line numbers, however they are laid out."""

import json
import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from envs.errors import UsageError, warn

SPACE = re.compile(r"(?:[ \t\n]|\xef\xbb\xbf)*")  # with byte-order marks, which joined files have in the middle
decode = json.JSONDecoder().raw_decode


def read_records(path: Path, is_record: Callable[[Any], bool]) -> Iterator[tuple[int, Any]]:
    """Yield (line, record) from JSON Lines, a JSON array, an object keyed by id, or one record alone."""
    try:
        # One character a byte, until a record is cut out: decoded whole, one emoji makes a text four times as big.
        text = path.read_text("latin-1").rstrip(" \t\n")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Correct the path.") from error
    line, counted = 1, 0
    try:
        for start, end in _spans(text, is_record):
            line, counted = line + text.count("\n", counted, start), start
            yield line, json.loads(text[start:end].encode("latin-1").decode())
    except _CutShort:
        last_line = text.count("\n") + 1
        warn(f"{path}, line {last_line}: the last line is cut off, as by a crash, and was skipped.")
    except json.JSONDecodeError as error:
        found = text[max(error.pos - 20, text.rfind("\n", 0, error.pos) + 1) : error.pos + 60].split("\n")[0]
        raise UsageError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg.removesuffix(' at')}) near {found!a}. "
            "Save it as JSON or JSON Lines, in UTF-8."
        ) from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path}, from line {line}: the JSON is too deep or has too long a number.") from error


class _CutShort(Exception):
    pass


def _skip(text: str, at: int) -> int:
    space = SPACE.match(text, at)
    return space.end() if space else at


def _spans(text: str, is_record: Callable[[Any], bool]) -> Iterator[tuple[int, int]]:
    at = 0
    while (at := _skip(text, at)) < len(text):
        if _holds_records(text, at, is_record):
            at = yield from _members(text, at)
            continue
        try:
            end = decode(text, at)[1]
        except json.JSONDecodeError as error:
            ran_out = error.pos == len(text) or error.msg.startswith("Unterminated") or text[-1] != "}"
            line_end = text.find("\n", at)
            if text[at] == "{" and line_end < 0 and ran_out:
                raise _CutShort from error
            if 0 <= line_end < error.pos and text.startswith(
                "{", _skip(text, line_end)
            ):  # it read into the next record
                raise json.JSONDecodeError("The line ends too soon", text, line_end) from error
            raise
        yield at, end
        at = end


def _holds_records(text: str, at: int, is_record: Callable[[Any], bool]) -> bool:
    """Whether an array starts here, or an object whose first value is a record."""
    if text[at] != "{":
        return text[at] == "["
    try:
        start, end = next(_members(text, at))
    except (StopIteration, json.JSONDecodeError):
        return False
    return text[start] == "{" and is_record(json.loads(text[start:end]))


def _members(text: str, at: int) -> Generator[tuple[int, int], None, int]:
    """The span of each value in the array or object that opens at `at`. Returns where that ends."""

    def expect(mark: str, at: int) -> int:
        at = _skip(text, at)
        if not text.startswith(mark, at):
            raise json.JSONDecodeError(f"Expecting '{mark}'", text, at)
        return _skip(text, at + 1)

    closing = "]" if text[at] == "[" else "}"
    at = _skip(text, at + 1)
    while not text.startswith(closing, at):
        start = at if closing == "]" else expect(":", decode(text, at)[1])
        end = decode(text, start)[1]
        yield start, end
        at = _skip(text, end)
        if not text.startswith(closing, at):
            at = expect(",", at)
    return at + 1
