"""Turn a record, in any of the shapes that people log, into an episode in this project's log format."""

import json
import math
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from envs.episodes import FORMAT_VERSION, Message, Record
from envs.errors import UsageError
from envs.tools import schemas

MESSAGES_KEYS = ("messages", "conversations", "conversation", "traj", "trajectory")
REWARD_KEYS = ("reward", "meta.reward", "metadata.reward", "info.reward")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "environment", "observation"], "user"),
    **dict.fromkeys(["tool", "function", "ipython"], "tool"),
    **dict.fromkeys(["assistant", "gpt", "model", "agent", "function_call"], "assistant"),
}


@dataclass(frozen=True)
class Shape:
    """Where a log keeps things, if not in the usual places. A key may be a dotted path."""

    messages_key: str | None = None
    reward_key: str | None = None
    skip_turns: int = 0

    def is_record(self, value: Any) -> bool:
        return self._messages(value) is not None

    def episode(self, record: Any) -> Record:
        logged = self._messages(record)
        if logged is None:
            holds = f"the keys {reprlib.repr(list(record))}" if isinstance(record, dict) else reprlib.repr(record)
            key = self.messages_key or "messages"
            raise UsageError(f"found no list under '{key}', only {holds}. Name the list with --messages-key.")
        if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
            raise UsageError(f"the log has format version {version}. Upgrade cleanturn to read it.")
        if isinstance(record.get("system"), str) and record["system"]:
            logged = [{"role": "system", "content": record["system"]}, *logged]
        messages = _alternate([_message(message, self.reward_key) for message in logged])
        replies = [message for message in messages if message["role"] == "assistant"]
        for reply in replies[: self.skip_turns]:
            reply["weight"] = 0
        trained = [reply for reply in replies if "weight" not in reply]
        if not trained:
            cause = (
                "all are flagged as context or skipped by --skip-turns" if replies else "no message is the assistant's"
            )
            raise UsageError(f"there is no agent turn to train on: {cause}.")

        episode: Record = {"format_version": FORMAT_VERSION}
        total = _first(record, [self.reward_key] if self.reward_key else REWARD_KEYS)
        if total is not None or any("reward" in reply for reply in replies):
            paid = sum(reply.get("reward", 0.0) for reply in replies)
            episode["reward"] = paid if total is None else _number(total, "reward")
            if not math.isclose(episode["reward"], paid):  # what the turns do not account for came at the end
                trained[-1]["reward"] = trained[-1].get("reward", 0.0) + episode["reward"] - paid
        if _flag(record, "truncated") and not _flag(record, "terminated"):
            episode["truncated"] = True
        for key, kind in {"success": bool, "task_id": str | int, "history_turns": int, "seed": int}.items():
            if isinstance(record.get(key), kind):
                episode[key] = record[key]
        if tools := schemas(record.get("tools")):
            episode["tools"] = tools
        return episode | {"messages": messages}

    def _messages(self, record: Any) -> list[Any] | None:
        for key in [self.messages_key] if self.messages_key else MESSAGES_KEYS:
            if isinstance(messages := _first(record, [key]), list):
                return messages
        prompt, response = _first(record, ["prompt"]), _first(record, ["response", "completion"])
        if self.messages_key or prompt is None or response is None:
            return None
        prompt = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        response = response if isinstance(response, list) else [{"role": "assistant", "content": response}]
        return [message | {"weight": 0} if isinstance(message, dict) else message for message in prompt] + response


def _first(record: Any, keys: list[str] | tuple[str, ...]) -> Any:
    """The first value that is there and not null."""
    for key in keys:
        value = record
        for part in [key] if isinstance(record, dict) and key in record else key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def _number(value: Any, what: str) -> float:
    try:
        number = float({"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"'{what}' is {reprlib.repr(value)}, not a finite number or a boolean.")
    return number


def _flag(holder: dict[str, Any], key: str, default: bool = False) -> bool:
    return default if holder.get(key) is None else _number(holder[key], key) != 0


def _message(logged: Any, reward_key: str | None) -> Message:
    name = _first(logged, ["role", "from"])
    if name is None:
        raise UsageError(f"the message {reprlib.repr(logged)} has no 'role' or 'from'.")
    role = ROLES.get(str(name).strip().lower())
    if role is None:
        raise UsageError(f"the role {reprlib.repr(name)} is unknown. Known roles: {', '.join(ROLES)}.")
    calls = logged.get("tool_calls") or logged.get("function_call") or []
    if not (calls or "content" in logged or "value" in logged):
        raise UsageError(f"the message {reprlib.repr(logged)} has no 'content' or 'value'.")
    content = _first(logged, ["content", "value"])
    parts = content if isinstance(content, list) else [content]
    kinds = [_first(part, ["type"]) for part in parts]
    calls = [*(p for p in parts if _first(p, ["type"]) == "tool_use"), *(calls if isinstance(calls, list) else [calls])]
    text = _text([part for part, kind in zip(parts, kinds, strict=True) if kind != "tool_use"])
    message: Message = {"role": "tool" if role == "user" and "tool_result" in kinds else role, "content": text}
    if calls and role == "assistant":  # how they are worded depends on the model
        message["tool_calls"] = [_call(call) for call in calls]
    if (reward := _first(logged, [reward_key or "reward"])) is not None:
        message["reward"] = _number(reward, "reward")
    if role != "assistant":
        return message
    if not (_flag(logged, "loss", True) and _flag(logged, "weight", True)):
        message["weight"] = 0
    if actions := logged.get("actions"):
        if not isinstance(actions, list) or not all(isinstance(action, str) for action in actions):
            raise UsageError(f"'actions' is {reprlib.repr(actions)}, not a list of strings.")
        message["actions"] = list(dict.fromkeys(actions))
    if logged.get("logprob") is not None:
        message["logprob"] = _number(logged["logprob"], "logprob")
        if message["logprob"] > 1e-6:
            raise UsageError(f"'logprob' is {message['logprob']}. The logarithm of a probability is at most 0.")
    return message


def _text(content: Any) -> str:
    match content:
        case None:
            return ""
        case str():
            return content
        case list():
            return "\n".join(map(_text, content))
        case {"text": str(text)} | {"type": "thinking", "thinking": str(text)}:
            return text
        case {"type": "tool_result"}:
            return _text(content.get("content"))
        case {"type": str(kind)} if any(medium in kind for medium in ("image", "audio", "video", "file", "document")):
            raise UsageError(f"a message holds a part of type {kind!r}. Only text can be trained on.")
    return json.dumps(content, ensure_ascii=False)  # a number, or a tool's structured answer


def _call(call: Any) -> dict[str, Any]:
    name = _first(call, ["function.name", "name"])
    arguments = _first(call, ["function.arguments", "arguments", "input", "args"])
    if name is None:
        raise UsageError(f"the tool call {reprlib.repr(call)} has no name.")
    if isinstance(arguments, str):
        with suppress(json.JSONDecodeError):  # the agent's own mistake stays as it was made
            arguments = json.loads(arguments)
    return {"name": str(name), "arguments": arguments or {}}


def _alternate(logged: list[Message]) -> list[Message]:
    """Instructions, then observations and replies in turn: the one order that every chat template takes."""
    messages: list[Message] = []
    for message in logged:
        last = messages[-1]["role"] if messages else None
        if message["role"] == "assistant":
            messages += [message] if last in ("user", "tool") else [{"role": "user", "content": ""}, message]
            continue
        reward = message.pop("reward", None)  # logged with an observation, it pays the reply that led there
        if reward is not None and (reply := next((m for m in reversed(messages) if m["role"] == "assistant"), None)):
            reply["reward"] = reply.get("reward", 0.0) + reward
        allowed = ("system",) if last in (None, "system") else ("tool",)
        role = message["role"] if message["role"] in allowed else "user"
        if role == last or last in ("user", "tool"):
            messages[-1]["role"] = role if role == last else "user"
            messages[-1]["content"] += "\n\n" + message["content"]
        else:
            messages.append(message | {"role": role})
    return messages
