"""Rerun the learning results of docs/results.md. Finished runs are kept and unfinished ones resume.

python benchmarks/learning.py --rows default guess --seeds 1 2 3
"""

import json
import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from results import boil, table

ROOT = Path(__file__).parents[1]


@dataclass
class Row:
    flags: str = ""
    script: str = "ppo_multiturn.py"
    adapter_of: str | None = None  # starts from that row's adapter of the same seed
    measure: Literal["itself", "afterwards", "exactly"] = "itself"  # afterwards spares evaluating its start again
    log_epsilon: float | None = None  # learns from a log of the expert, who acts at random in this share of turns


GUESS = "--model HuggingFaceTB/SmolLM2-135M-Instruct --env-id GuessNumber-v0 --total-timesteps 10000"
COIN = '{"game": "coin", "params": "numLocations=3,numDistractorItems=0,includeDoors=0", "max_steps": 6}'
SENTIMENT = (
    f"--env-id {shlex.quote(str(ROOT))}/examples/sentiment.py:reviews --model distilbert/distilgpt2 "
    "--quantization none --max-new-tokens 16 --num-envs 32 --num-steps 1 --total-timesteps 800 --learning-rate 5e-4 "
    "--kl-coef 0.03"
)
QUICK = "--quantization none --micro-batch-tokens 400"  # smaller passes hold less padding
LOCAL = f"--env-id BabyAI-GoToLocal-v0 {QUICK}"
BARE = f"{LOCAL} --action-mode generate"  # which ignores the log's actions and probabilities, as if it had none
EVALUATION = "--total-timesteps 0 --eval-episodes 200 --micro-batch-tokens 400"
EXPERT = "--env-id BabyAI-GoToLocal-v0 --policy expert --episodes 100 --seed 0"
TASKS = ROOT / "benchmarks/first_try_tasks.py"
SMOL = "--model HuggingFaceTB/SmolLM2-135M-Instruct"
OWN_TASKS = ("Switchboard", "Lift", "Cheese", "Errands", "Fishing", "Greenhouse", "Helpdesk")


def first_try(task: str, turns: int, flags: str = "", script: str = "ppo_multiturn.py") -> Row:
    return Row(f"--env-id {shlex.quote(str(TASKS))}:{task} --total-timesteps {turns} {flags}", script)


def sentences(**kwargs: object) -> str:
    return f"--env-kwargs {shlex.quote(json.dumps({'wording': 'sentences', **kwargs}))}"


MIXED = "--env-id BabyAI-Mixed-v0"
GENERALISATION: dict[str, dict[str, object]] = {
    "objects": {"missions": "unseen-objects"},
    "invented": {"invented_words": True},
    "composition": {"missions": "unseen-composition"},
    "synonyms": {"action_synonyms": True},
}
FIRST_TRY = {
    "trailhead": first_try("Trailhead", 4096),
    "pennies": first_try("Pennies", 4096),
    "cellar": first_try("Cellar", 12288),
    **{task.lower(): first_try(task, 6144) for task in OWN_TASKS},
    "trailhead-smol": first_try("Trailhead", 4096, SMOL),
    "cellar-smol": first_try("Cellar", 12288, SMOL),
}
ABLATED = "benchmarks/ablations.py"
ROWS = {
    "default": Row(),
    **FIRST_TRY,
    **{f"{task.lower()}-long": first_try(task, 12288) for task in OWN_TASKS},
    "trailhead-entropy": first_try("Trailhead", 4096, "--without barrier", ABLATED),
    "trailhead-raw-states": first_try("Trailhead", 4096, "--without standard-states", ABLATED),
    "trailhead-one-step": first_try("Trailhead", 4096, "--without critic-steps", ABLATED),
    "pennies-raw-returns": first_try("Pennies", 4096, "--without return-units", ABLATED),
    "cheese-short-sight": first_try("Cheese", 6144, "--gamma 0.9"),
    "taxi": Row("--env-id Taxi-v4 --total-timesteps 16384"),
    "frozen-lake": Row("--env-id FrozenLake-v1 --total-timesteps 16384"),
    "local": Row(f"{LOCAL} --total-timesteps 10000 --eval-episodes 200"),
    "local-sentences": Row(f"{LOCAL} {sentences()} --total-timesteps 20000 --eval-episodes 200"),
    "mixed": Row(f"{MIXED} {sentences()} {QUICK} --total-timesteps 40000 --eval-episodes 200"),
    **{
        f"mixed-{name}": Row(f"{MIXED} {sentences(**kwargs)} {EVALUATION}", adapter_of="mixed")
        for name, kwargs in GENERALISATION.items()
    },
    "unseen-ball": Row(f"--env-id BabyAI-GoToRedBall-v0 {EVALUATION}", adapter_of="local"),
    "unseen-pickup": Row(f"--env-id BabyAI-PickupLoc-v0 {EVALUATION}", adapter_of="local"),
    "blackjack": Row(
        "--env-id Blackjack-v1 --quantization none --total-timesteps 16384 --num-envs 64 --gamma 1 --gae-lambda 1 "
        "--learning-rate 1e-3",
        measure="exactly",
    ),
    "grpo": Row("--total-timesteps 2048 --num-envs 4", "examples/grpo.py"),
    "clone": Row(f"{LOCAL} --ppo-rounds 0", "ppo_offline.py", measure="afterwards", log_epsilon=0),
    "eto": Row(f"{LOCAL} --bc-epochs 0", "examples/eto.py", "clone", "afterwards", log_epsilon=0),
    "clone-online": Row(f"{LOCAL} --total-timesteps 2048", adapter_of="clone", measure="afterwards"),
    "slips-clone": Row(f"{LOCAL} --ppo-rounds 0", "ppo_offline.py", measure="afterwards", log_epsilon=0.1),
    "slips-ppo": Row(f"{LOCAL} --bc-epochs 0", "ppo_offline.py", "slips-clone", "afterwards", log_epsilon=0.1),
    "bare-clone": Row(f"{BARE} --ppo-rounds 0", "ppo_offline.py", measure="afterwards", log_epsilon=0),
    "bare-ppo": Row(f"{BARE} --bc-epochs 0", "ppo_offline.py", "bare-clone", "afterwards", log_epsilon=0),
    "guess": Row(f"{GUESS} --quantization none"),
    "guess-nf4": Row(GUESS),
    "guess-generate": Row(f"{GUESS} --quantization none --action-mode generate"),
    "sentiment": Row(SENTIMENT),
    "nlpo": Row(SENTIMENT, "examples/nlpo.py"),
    "coin": Row(
        f"--env-id TextWorldExpress-v0 --env-kwargs '{COIN}' --history-turns 0 --num-envs 8 --env-workers 8 "
        "--length-normalize --learning-rate 3e-4 --total-timesteps 768 --eval-episodes 200"
    ),
}


def python(*words: object) -> dict[str, float]:
    """Run a command. Returns its time and peak memory."""
    started, process = time.perf_counter(), subprocess.Popen([sys.executable, *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("A run did not finish. Give this command again to resume it.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": round(time.perf_counter() - started), "peak_gb": round(peak_bytes / 1e9, 2)}


def train(script: str, folder: Path, *flags: object) -> dict[str, float]:
    """Finish the run in `folder`. Returns its cost, if it ran here from start to end."""
    if not (folder / "checkpoint.pt").exists():
        return python(ROOT / script, *flags, "--run-dir", folder)
    if not (folder / "summary.json").exists():
        python(ROOT / script, "--resume", folder)
    return {}


def run(name: str, seed: int, out: Path) -> Path:
    """Train and measure one seed of a row, after whatever it builds on."""
    row, folder = ROWS[name], out / f"{name}-{seed}"
    if (folder / "measured.json").exists():
        return folder
    flags = [*shlex.split(row.flags), "--seed", seed]
    if row.adapter_of:
        flags += ["--init-adapter", run(row.adapter_of, seed, out) / "adapter"]
    if row.log_epsilon is not None:
        if not (log := out / f"expert-{row.log_epsilon}.jsonl").exists():
            python("-m", "envs", "record", *EXPERT.split(), "--epsilon", row.log_epsilon, "--out", log)
        flags += ["--data", log]
    measured: dict[str, Any] = train(row.script, folder, *flags, *["--eval-episodes", 0] * (row.measure != "itself"))
    if row.measure == "afterwards":
        evaluation = ["--init-adapter", folder / "adapter", "--seed", seed, *EVALUATION.split()]
        train("ppo_multiturn.py", folder / "evaluation", *evaluation)
        measured["final_eval"] = boil(folder / "evaluation")["final_eval"]
    elif row.measure == "exactly":
        import blackjack  # only now, as it loads torch

        measured["exact_return"] = blackjack.main(folder / "adapter")
    (folder / "measured.json").write_text(json.dumps(measured))
    return folder


def main(rows: tuple[str, ...] = ("default",), seeds: tuple[int, ...] = (1, 2, 3), out: Path = Path("runs")) -> None:
    if unknown := set(rows) - ROWS.keys():
        sys.exit(f"There is no row {min(unknown)}. The rows are {', '.join(ROWS)}.")
    folders = [run(name, seed, out) for name in rows for seed in seeds]
    print(*table({folder.name: boil(folder) for folder in folders}), sep="\n")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
