"""Put a text environment behind HTTP, with the standard library alone, so that it can keep its own Python.

python examples/serve.py envs:make --kwargs '{"env_id": "GuessNumber-v0"}' --port 8000
ppo-multiturn --env-id HTTP-v0 --env-kwargs '{"url": "http://127.0.0.1:8000"}'

It listens on this machine only and checks no password. Reach it from another through an SSH tunnel.
"""

from __future__ import annotations

import argparse
import json
import sys
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from typing import Any

sessions: dict[str, Any] = {}


def answer(route: str, request: dict[str, Any]) -> dict[str, Any]:
    if route == "open":
        env = sessions[request["session"]] = build(**options.kwargs)
        find = getattr(env, "get_wrapper_attr", env.__getattribute__)  # gymnasium's wrappers hide attributes
        has = getattr(env, "has_wrapper_attr", lambda name: hasattr(env, name))
        stated = {name: find(name) for name in ("history_turns", "max_new_tokens", "max_steps") if has(name)}
        return {**stated, "expert": has("expert_action")}
    if request["session"] not in sessions:
        raise LookupError("no such session: the server may have restarted")
    env = sessions[request["session"]]
    if route == "reset":
        return dict(zip(("observation", "info"), env.reset(seed=request["seed"])))
    if route == "step":
        return dict(zip(("observation", "reward", "terminated", "truncated", "info"), env.step(request["action"])))
    if route == "expert":
        return {"action": getattr(env, "get_wrapper_attr", env.__getattribute__)("expert_action")()}
    if route == "close":
        getattr(sessions.pop(request["session"]), "close", lambda: None)()
        return {}
    raise LookupError(f"no such route: {route}")


def plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's values, and whatever else is in info


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, body = 200, json.dumps(answer(self.path.strip("/"), request), default=plain)
        except Exception as error:
            traceback.print_exc()
            status, body = 500, f"{type(error).__name__}: {error}"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: Any) -> None:
        """A line for every step would bury the tracebacks."""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environment", help="module:Class, or module:function that builds one")
    parser.add_argument("--kwargs", type=json.loads, default={}, help="a JSON object of its arguments")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    sys.path.insert(0, ".")
    module, _, name = options.environment.partition(":")
    build = getattr(import_module(module), name)
    ThreadingHTTPServer.request_queue_size = 256  # all environments may call at once
    server = ThreadingHTTPServer(("127.0.0.1", options.port), Handler)
    print(f"Serving {options.environment} at http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
