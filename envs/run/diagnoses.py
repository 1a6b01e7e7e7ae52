"""Say what is wrong with a run, from its metrics. The thresholds leave room for the swings of healthy runs."""

import math
from collections.abc import Callable, Iterator
from statistics import mean, median
from typing import Any

from envs.games.prompts import RUNNING_TEXT

Row = dict[str, Any]


def diagnose(rows: list[Row], settings: dict[str, Any], random_play: Callable[[], str]) -> Iterator[tuple[str, str]]:
    """(name, sentence) for each symptom at the last row. `random_play` says how soon that finds a reward."""

    def recent(name: str, count: int, skip: int = 0, average: Callable[[list[float]], float] = mean) -> float:
        """The average over `count` rows. Until there are so many it is nan, which fails every comparison."""
        values = [row.get(name) for row in rows[-count - skip :]][:count]
        known = [value for value in values if value is not None]
        return average(known) if len(rows) >= count + skip and len(known) == count else math.nan

    # bfloat16 rounds differently in different batches; float32 hardly does.
    dtype = settings.get("dtype", "auto")
    exact = dtype == "float32" or (dtype == "auto" and settings["device"] == "cpu")
    if (gap := recent("losses/initial_log_ratio", 1)) > (0.01 if exact else 1.0):
        yield (
            "mismatch",
            f"The rollout and the update disagree about the same reply, by {gap:.2g} in log-probability, so PPO is "
            "training another policy than the one that played. Try --quantization none, or a --max-context-tokens "
            "below the length at which the model rescales its positions.",
        )
    if "total_timesteps" not in settings:  # offline: nothing is played, and large steps are by design
        return

    explore = "Raise --ent-coef" if settings.get("ent_coef", 0) < 0.3 else "Raise --total-timesteps"
    last_reward = next((row["global_step"] for row in reversed(rows) if row["charts/reward_rate"]), 0)
    turns = rows[-1]["global_step"] - last_reward
    if recent("charts/reward_rate", 3) == 0 and turns >= min(1500, settings["total_timesteps"] / 2):
        yield (
            "no reward",
            f"No reward has been seen in the last {turns:,} turns, so there is nothing to learn from. {random_play()} "
            f"{explore}, or clone an expert with ppo-offline and give --init-adapter.",
        )
    ended = [row for row in rows if row["charts/episodes"]]
    returns = {row[name] for row in ended for name in ("charts/min_return", "charts/max_return")}
    if last_reward and len(returns) == 1 and len(rows) >= 3 and sum(row["charts/episodes"] for row in ended) >= 30:
        yield (
            "equal returns",
            f"Every episode so far has returned {returns.pop():g}, so PPO has nothing to compare. Check with "
            "python -m envs check that the reward depends on the replies.",
        )
    if (episodes := recent("charts/episodes", 10)) < 1:
        yield (
            "few episodes",
            f"Only {10 * episodes:.0f} episodes ended in the last 10 iterations, too few for the trend in success to "
            "mean anything. Raise --num-steps or --num-envs.",
        )
    span = max(returns, default=0) - min(returns, default=0)
    if (same := recent("charts/same_replies", 3)) > 0.8 and span and recent("charts/success_rate", 3) < 0.9:
        yield (
            "constant",
            f"{same:.0%} of episodes get the same replies, whatever the observation. The policy has found the best "
            f"guess and not the task, even if its success has risen. {explore}, and start again.",
        )
    flat = recent("charts/episodic_return", 5) <= recent("charts/episodic_return", 5, skip=5) + 0.01 * span
    if flat and (entropy := recent("losses/entropy", 10)) < 0.05 and recent("charts/success_rate", 5) < 0.9:
        yield (
            "collapsed",
            f"The policy has stopped exploring (entropy {entropy:.3f}) while its return is flat. Start again with a "
            "higher --ent-coef or a lower --learning-rate.",
        )
    kl, clipped = recent("losses/approx_kl", 3), recent("losses/clipfrac", 3)
    if kl > 0.3 or clipped > 0.6:
        yield (
            "large steps",
            f"Updates move the policy too far (KL {kl:.2g}, {clipped:.0%} of ratios clipped), which can undo what it "
            "has learned. Lower --learning-rate, or set --target-kl 0.05.",
        )
    # Medians, since a small batch without a reward has almost no variance, and can score -10 or less.
    slow, fast = (recent("losses/explained_variance", count, average=median) for count in (30, 10))
    useless = slow < 0.005 or fast < -0.5
    gain = recent("charts/episodic_return", 5) - recent("charts/episodic_return", 5, skip=25)
    stuck = not turns and len(returns) > 1 and not gain > 0.15 * span
    if useless and stuck and settings["vf_coef"] and recent("charts/success_rate", 5) < 0.9:
        yield (
            "critic",
            "The return is flat and the critic explains none of it: so far, nothing that the policy reads tells a good "
            "turn from a bad one. If the observations hold what it needs, raise --total-timesteps.",
        )
    if (invalid := recent("charts/invalid_rate", 5)) > 0.5:
        yield (
            "invalid",
            f"{invalid:.0%} of replies name no action. Use --action-mode score if the environment lists actions, or "
            "clone some examples with ppo-offline and give --init-adapter.",
        )
    if (cut := recent("charts/cut_rate", 5)) > 0.5 and settings["chat_template"] != RUNNING_TEXT:
        yield (
            "cut",
            f"{cut:.0%} of replies are cut at {settings['max_new_tokens']} tokens. If the action comes late, raise "
            "--max-new-tokens; if it comes first, end the reply with --stop.",
        )
    if (overflow := recent("charts/overflow_rate", 3)) > 0.1:
        yield (
            "overflow",
            f"{overflow:.0%} of turns overflow the context and lose their oldest history. Raise --max-context-tokens, "
            "or choose a window with --history-turns.",
        )


def interval(evaluation: Row) -> tuple[float, float]:
    """Wilson's 95% interval for the success rate, which also holds near 0 and 1."""
    rate, count, z = evaluation["success_rate"], evaluation["episodes"], 1.959964
    centre, width = rate + z**2 / (2 * count), z * math.sqrt(rate * (1 - rate) / count + z**2 / (4 * count**2))
    return max(0.0, (centre - width) / (1 + z**2 / count)), min(1.0, (centre + width) / (1 + z**2 / count))


def verdict(before: Row, after: Row, start: str = "") -> str:
    """Success before and after, and whether Newcombe's 95% interval for their difference leaves out zero."""
    low, high = sorted([before, after], key=lambda evaluation: evaluation["success_rate"])
    noise = math.hypot(interval(low)[1] - low["success_rate"], high["success_rate"] - interval(high)[0])
    if high["success_rate"] - low["success_rate"] > noise:
        judgement = f"a {'gain' if high is after else 'loss'} beyond noise"
    else:
        judgement = f"within the noise of {after['episodes']} episodes"
    first, last = (
        "{:.2f} (95% interval {:.2f} to {:.2f})".format(e["success_rate"], *interval(e)) for e in (before, after)
    )
    return f"Success went from {first}{start} to {last}: {judgement}."


def conclusion(evaluations: Row) -> str:
    """The run's last word, if it has both evaluations. Offline PPO is judged against its clone."""
    initial, cloned, final = (evaluations.get(name) for name in ("initial_eval", "bc_eval", "final_eval"))
    if cloned and final and evaluations.get("kept_round"):
        return verdict(cloned, final, " after cloning")
    return verdict(initial, final) if initial and final and evaluations["global_step"] else ""
