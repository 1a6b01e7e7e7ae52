"""Lay a conversation out as one model's tokens: through its chat template, or in plain text where that falls short."""

import inspect
import json
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import jinja2

from envs.episodes import Message, Tool
from envs.errors import UsageError, warn

PLAIN_LAYOUT = "{% for m in messages %}{{ m.content }}\n{% if m.role == 'user' %}Action:\n{% endif %}{% endfor %}"
PLAIN_TOOLS = 'To call a tool, reply with {"name": ..., "arguments": {...}}. The tools:'
PLAIN_RESULT = "Tool result: "
CUT = "\ufdd0"  # text is tokenised separately on either side of this mark, which Unicode keeps for such private use
ASKED: Message = {"role": "user", "content": "USER"}
ANSWERED: Message = {"role": "assistant", "content": "REPLY"}
warn_once = cache(warn)


class Layout:
    """What a template can do is found by trying it, never by the model's name."""

    def __init__(self, tokenizer: Any, args: Any, seq2seq: bool) -> None:
        self.tokenizer, self.args = tokenizer, args
        tokenizer.chat_template = args.chat_template or tokenizer.chat_template
        if not tokenizer.chat_template:
            start = "{{ bos_token }}" if tokenizer.bos_token_id in tokenizer.encode("") else ""
            tokenizer.chat_template = start + PLAIN_LAYOUT + ("{{ eos_token }}" if seq2seq else "")
        template, self.options = str(tokenizer.chat_template), json.loads(args.chat_template_kwargs)
        for option in self.options:
            if option in inspect.signature(tokenizer.apply_chat_template).parameters:
                raise UsageError(f"--chat-template-kwargs cannot set {option}, which is no option of the template.")
            if option not in template:
                warn_once(f"This model's chat template has no option {option}, so it changes nothing.")

        added = tokenizer.added_tokens_decoder
        controls = {id: token.content for id, token in added.items() if token.special}
        markup = [token.content for token in added.values() if token.content.strip() and token.content in template]
        self.control_text, self.markup_text = _any_of([*controls.values()]), _any_of(markup)
        self.has_system_role = "SYSTEM" in self._try([{"role": "system", "content": "SYSTEM"}, ASKED])
        probe = [{"type": "function", "function": {"name": "PROBE", "description": "", "parameters": _NO_PARAMETERS}}]
        self.has_tools = "PROBE" in self._try([ASKED], probe)
        result = {"role": "tool", "content": "RESULT"}
        self.has_tool_role = self.has_tools and "RESULT" in self._try([ASKED, ANSWERED, result], probe)
        closing = self.encode(self._apply([ASKED, ANSWERED], prompt=False).split("REPLY")[-1])
        self.end_of_turn: int = next((id for id in closing if id in controls), tokenizer.eos_token_id)
        self.shorten = lru_cache(1024)(self._shorten)  # every later turn reads an observation again

    def quote(self, value: Any, pattern: re.Pattern[str] | None = None) -> Any:
        """Cut through anything that reads as a control token, so that it stays text."""
        if isinstance(value, dict):
            return {self.quote(key): self.quote(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self.quote(member) for member in value]
        if isinstance(value, str):
            return (pattern or self.control_text).sub(lambda found: found[0][0] + CUT + found[0][1:], value)
        return value

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(id for piece in text.split(CUT) for id in self.tokenizer.encode(piece, add_special_tokens=False))

    def render(self, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
        """The text that asks for the next reply. What stands between two replies becomes one message."""
        if tools and not self.has_tools:
            schemas = [json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools]
            listing, at = "\n".join([PLAIN_TOOLS, *schemas]), int(messages[0]["role"] == "system")
            messages, tools = [*messages[:at], {"role": "system", "content": listing}, *messages[at:]], ()
        chat: list[Message] = []
        for message in messages:
            role, text, last = message["role"], message["content"], chat[-1]["role"] if chat else None
            text = self.quote(self.shorten(text) if role in ("user", "tool") else text)
            if role == "tool":
                text = self.quote(text, self.markup_text)  # or a result could close its own tags
                role, text = (
                    (role, text) if self.has_tool_role and last == "assistant" else ("user", PLAIN_RESULT + text)
                )
            role = "user" if role == "system" and not self.has_system_role else role
            if role == last:
                chat[-1]["content"] += "\n\n" + text
            else:
                chat.append({"role": role, "content": text})
        return self._apply(chat, self.quote(list(tools)))

    def has_ended(self, reply: tuple[int, ...]) -> bool:
        ends = reply[-1] in (self.end_of_turn, self.tokenizer.eos_token_id)
        return ends or any(stop in self.tokenizer.decode(reply) for stop in self.args.stop)

    def reply_text(self, reply: tuple[int, ...]) -> str:
        """What the environment hears: no control tokens, and nothing from the first stop string on."""
        text: str = self.tokenizer.decode(reply, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text[: min((text.index(stop) for stop in self.args.stop if stop in text), default=None)]

    def spoken(self, text: str, calls: list[dict[str, Any]]) -> str | None:
        """A logged reply with tool calls, as this model would have said it. None if its template has no such form."""
        calls = [{"type": "function", "id": f"call{n:05}", "function": call} for n, call in enumerate(calls)]
        asked = self._apply([ASKED])
        whole = self._try([ASKED, self.quote(ANSWERED | {"content": text, "tool_calls": calls})], prompt=False)
        said = whole.removeprefix(asked).split(self.tokenizer.decode([self.end_of_turn]))[0]
        said = self.control_text.sub("", said).replace(CUT, "")  # an environment never hears control tokens
        complete = text.split("</think>")[-1].strip() in said and all(c["function"]["name"] in said for c in calls)
        return said if self.has_tools and whole.startswith(asked) and complete else None

    def _shorten(self, observation: str) -> str:
        """Cut the middle out of a long observation, and say so. Its two ends tend to hold the topic and the prompt."""
        limit = self.args.max_observation_tokens
        if limit is None or len(observation.encode()) < limit:
            return observation
        spans = self.tokenizer(observation, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        if len(spans) <= limit:
            return observation
        for kept in range(limit // 2, 0, -1):
            start, end = observation[: spans[kept][0]], observation[spans[-kept - 1][1] :]
            text = f"{start}\n[{len(spans) - 2 * kept} tokens cut]\n{end}"
            if len(self.encode(self.quote(text))) <= limit:
                break
        return text

    def _apply(self, chat: list[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        options = self.options | {"tools": list(tools) or None, "add_generation_prompt": prompt}
        return str(self.tokenizer.apply_chat_template(chat, tokenize=False, **options))

    def _try(self, chat: list[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        try:
            return self._apply(chat, tools, prompt)
        except (jinja2.TemplateError, TypeError):
            return ""


_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")
