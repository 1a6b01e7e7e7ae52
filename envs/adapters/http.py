"""Any text environment behind a server, such as examples/serve.py."""

import json
import urllib.error
import urllib.request
import uuid
from contextlib import suppress
from http.client import HTTPException
from typing import Any

import gymnasium as gym

from envs.errors import UsageError

MAX_ANSWER_BYTES = 16_000_000
PREFERENCES = ("history_turns", "max_new_tokens", "max_steps")


class ServerError(Exception):
    """Costs an episode, like any failure of an environment, and stops the run if it keeps happening."""


class OverHTTP(gym.Env[str, str]):
    """One session on the server at `url`. `timeout` is how many seconds the server may stay silent."""

    def __init__(self, url: str, timeout: float = 60) -> None:
        if not str(url).startswith(("http://", "https://")) or not 0 < timeout < 1e6:
            raise UsageError("HTTP-v0 needs a url that begins with http:// or https://, and a timeout above 0.")
        self.url, self.timeout, self.session = url.rstrip("/"), timeout, uuid.uuid4().hex
        stated = self._post("open")
        vars(self).update({name: stated.get(name) for name in PREFERENCES})
        if stated.get("expert"):
            self.expert_action = lambda: self._post("expert", "action")["action"]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        answer = self._post("reset", "observation", seed=seed)
        return answer["observation"], answer.get("info") or {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        answer = self._post("step", "observation reward terminated truncated", action=action)
        return (
            answer["observation"],
            answer["reward"],
            answer["terminated"],
            answer["truncated"],
            answer.get("info") or {},
        )

    def close(self) -> None:
        self.timeout = min(self.timeout, 2)
        with suppress(ServerError):
            self._post("close")

    def _post(self, route: str, keys: str = "", **fields: Any) -> dict[str, Any]:
        """Never sent twice: a step that timed out may still have been taken."""
        url, body = f"{self.url}/{route}", json.dumps({"session": self.session, **fields}).encode()
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        try:
            try:
                with urllib.request.urlopen(request, timeout=self.timeout) as response:
                    content = response.read(MAX_ANSWER_BYTES + 1)
            except urllib.error.HTTPError as error:
                said = " ".join(error.read(500).decode(errors="replace").split())
                raise ServerError(f"{url} answered with error {error.code}: {said}") from None
        except (OSError, HTTPException) as error:
            if isinstance(cause := getattr(error, "reason", error), TimeoutError):
                raise ServerError(f"{url} was silent for {self.timeout:g} s. Raise timeout in --env-kwargs.") from None
            raise ServerError(f"Cannot reach {url}: {cause}. Is the server running?") from None
        if len(content) > MAX_ANSWER_BYTES:
            raise ServerError(f"{url} answered with more than the limit of {MAX_ANSWER_BYTES:,} bytes.")
        with suppress(ValueError):
            if isinstance(answer := json.loads(content), dict) and answer.keys() >= set(keys.split()):
                return answer
        raise UsageError(f"{url} answered {content[:100]!r}, not a JSON object with the keys [{keys}]. Check the url.")
