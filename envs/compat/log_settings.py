"""The offline script's rules as version 0.1 had them, which its copies import. Today's are in ppo_offline.py."""

from collections.abc import Callable
from math import exp, inf
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from envs.chat.layout import Layout
from envs.errors import UsageError, warn
from envs.logs import Log, read_log
from envs.logs.recording import random_log
from envs.logs.shapes import Shape
from envs.pool import Pool, ranks
from envs.pool.loader import parse_kwargs

DEMO_ENV, DEMO_TURNS = "BabyAI-GoToRedBallNoDists-v0", 5000  # the log of a run that is given none
SHORT_REPLY = 8  # tokens, on average; over longer replies a product of ratios is almost always near 0 or at its cap
SURE = 0.7  # mean probability of the logged actions; a light KL penalty did well at 0.54 and badly at 0.84
ALIKE = 0.1  # spread of returns over their mean; BabyAI's bot has 0.04, and random play more than 1


def open_log(args: Any) -> Log:
    if args.resume:  # a run keeps its episodes, whatever has become of --data
        log = read_log([Path(args.resume, "episodes.jsonl")], need_rewards=args.ppo_rounds > 0)
    elif args.data:
        shape = Shape(args.messages_key, args.reward_key, args.skip_turns)
        log = read_log(args.data, shape, args.ppo_rounds > 0, args.min_return)
    else:
        log = random_log(args.env_id, parse_kwargs(args.env_kwargs), DEMO_TURNS, args.seed, args.min_return)
        log = ranks.join([log])[0]  # every process needs the same
    print(log)
    return log


def settle(args: Any, log: Log, pool: Pool | None, layout: Layout) -> dict[str, Any]:
    """The settings that were left to the log or, failing that, the environment."""
    lengths = [len(layout.encode(layout.quote(reply["content"]))) + 1 for reply in log.replies()]
    prefers: Callable[[str, Any], Any] = pool.preference if pool else lambda _, default: default
    mode, rounds, returns = _action_mode(args.action_mode, log), args.ppo_rounds, log.returns()
    if rounds and len(set(returns)) == 1:
        warn(f"Every return is equal ({returns[0]:g}), so PPO has nothing to compare. This run only clones.")
        rounds = 0
    sureness = fmean(exp(reply.get("logprob", -inf)) for reply in log.replies()) if mode == "score" else 0
    if rounds and sureness >= 1:
        warn("Every logprob is 0: the log tried no alternatives, so PPO has nothing to compare. This run only clones.")
        rounds = 0
    expert = _sign_of_an_expert(sureness, returns)
    epochs = args.bc_epochs if args.bc_epochs >= 0 else 1 if rounds and not expert else 3
    if not rounds and not epochs:
        raise UsageError("Nothing to train: there is no round of PPO and --bc-epochs is 0.")
    if rounds:
        logged = sum("logprob" in reply for reply in log.replies()) if mode == "score" else 0
        share = "" if logged == len(lengths) else f" in {logged:,} turns, and the frozen clone in the rest"
        print(
            f"The behaviour policy is {f'given by the logged probabilities{share}' if logged else 'the frozen clone'}."
        )
    cap = args.max_new_tokens or max(*lengths, prefers("max_new_tokens", 64))
    if mode == "generate" and (cut := sum(length > cap for length in lengths)):
        warn(f"{cut:,} replies are longer than --max-new-tokens. Only their start is trained on.")
    windows = (args.history_turns, log.history_turns(), prefers("history_turns", -1))
    window = next(window for window in windows if window is not None)
    short = mode == "score" or sum(lengths) <= SHORT_REPLY * len(lengths)
    max_weight = (2.0 if short else 0.0) if args.max_weight is None else args.max_weight
    kl_coef = (2.0 if expert else 0.03 if max_weight else 0.5) if args.kl_coef is None else args.kl_coef
    if rounds and (reason := expert or ("" if max_weight else "Every turn has weight 1")):
        advice = " If the log is an expert's, cloning alone (--ppo-rounds 0) may do better." if expert else ""
        print(f"{reason}, so a KL penalty of {kl_coef} holds the policy.{advice}")
    return {
        "action_mode": mode,
        "minibatch_size": args.minibatch_size or min(max(len(lengths) // 32, 8), 512),
        "max_weight": max_weight,
        "kl_coef": kl_coef,
        "bc_epochs": epochs,
        "ppo_rounds": rounds,
        "max_new_tokens": cap,
        "history_turns": window,
    }


def _sign_of_an_expert(sureness: float, returns: list[float]) -> str:
    """Why the log looks like an expert's, if it does. An advantage is then mostly the critic's error."""
    if sureness > SURE:
        return "The log seldom tries alternatives"
    return "The log's returns hardly vary" if returns and pstdev(returns) < ALIKE * abs(fmean(returns)) else ""


def _action_mode(asked: str, log: Log) -> str:
    unlisted = sum(reply["content"] not in reply.get("actions", ()) for reply in log.replies())
    if unlisted and asked == "score":
        raise UsageError(f"{unlisted:,} logged replies are not among their 'actions'. Use --action-mode generate.")
    if asked != "auto":
        return asked
    if unlisted:
        print(f"{unlisted:,} logged replies are not among listed actions, so the policy will generate its replies.")
        return "generate"
    print("Every logged reply is one of its listed actions, so the policy will score them.")
    return "score"
