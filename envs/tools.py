"""Tool schemas and tool calls, as environments and logs give them."""

import json
import re
import reprlib
from contextlib import suppress
from typing import Any

from envs.episodes import Tool
from envs.errors import UsageError


def schemas(tools: Any) -> list[Tool]:
    """A copy in the form that chat templates read: {"type": "function", "function": {"name": ...}}."""
    with suppress(TypeError, ValueError, KeyError, AttributeError):
        listed = json.loads(tools if isinstance(tools, str) else json.dumps(tools)) if tools else []
        functions = [tool.get("function", tool) for tool in listed]
        if isinstance(listed, list) and all(isinstance(function["name"], str) for function in functions):
            return [{"type": "function", "function": function} for function in functions]
    raise UsageError(f"'tools' is {reprlib.repr(tools)}, not a list of JSON schemas that each have a name.")


def find_call(reply: str) -> tuple[str, dict[str, Any]] | None:
    """The name and arguments of a reply's first JSON tool call, whatever thoughts or tags surround it."""
    decoder, reply = json.JSONDecoder(), reply.split("</think>")[-1]
    for opening in re.finditer(r'\{\s*"', reply):
        with suppress(ValueError, RecursionError):
            call = decoder.raw_decode(reply, opening.start())[0]
            arguments = call.get("arguments", call.get("parameters", {}))
            if isinstance(call.get("name"), str) and isinstance(arguments, dict):
                return call["name"], arguments
    return None
