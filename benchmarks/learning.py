"""Rerun the learning results of online PPO. Finished runs are kept and unfinished ones resume.

python benchmarks/learning.py --rows default guess --seeds 1 2 3
"""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal

import tyro

Row = Literal["default", "guess", "guess-nf4", "guess-generate", "sentiment", "coin"]
SCRIPT = Path(__file__).parents[1] / "ppo_multiturn.py"
GUESS = "--model HuggingFaceTB/SmolLM2-135M-Instruct --env-id GuessNumber-v0"
SENTIMENT = shlex.quote(f"{SCRIPT.parent / 'examples/sentiment.py'}:reviews")
COIN = '{"game": "coin", "params": "numLocations=3,numDistractorItems=0,includeDoors=0", "max_steps": 6}'
FLAGS: dict[Row, str] = {
    "default": "",
    "guess": f"{GUESS} --quantization none --total-timesteps 10000",
    "guess-nf4": f"{GUESS} --total-timesteps 10000",
    "guess-generate": f"{GUESS} --quantization none --action-mode generate --total-timesteps 10000",
    "sentiment": f"--env-id {SENTIMENT} --model distilbert/distilgpt2 --quantization none --max-new-tokens 16 "
    "--num-envs 32 --num-steps 1 --total-timesteps 800 --learning-rate 5e-4 --ent-coef 0 --kl-coef 0.03",
    "coin": f"--env-id TextWorldExpress-v0 --env-kwargs '{COIN}' --history-turns 0 --num-envs 8 --env-workers 8 "
    "--length-normalize --learning-rate 3e-4 --total-timesteps 768 --eval-episodes 200",
}


def train(row: Row, seed: int, folder: Path) -> None:
    """Run the script, and record its time and peak memory unless it was resumed."""
    resumed = (folder / "checkpoint.pt").exists()
    flags = ["--resume"] if resumed else [*shlex.split(FLAGS[row]), "--seed", str(seed), "--run-dir"]
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, SCRIPT, *flags, folder])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{folder} did not finish. Run this command again to resume it.")
    if not resumed:
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        cost = {"seconds": round(time.perf_counter() - started), "peak_gb": round(peak_bytes / 1e9, 2)}
        (folder / "cost.json").write_text(json.dumps(cost))


def main(rows: tuple[Row, ...] = ("default",), seeds: tuple[int, ...] = (1, 2, 3), out: Path = Path("runs")) -> None:
    table = ["| row | seed | turns | success | mean return | seconds | peak GB |", "| --- " * 7 + "|"]
    for row in rows:
        for seed in seeds:
            folder = out / f"{row}-{seed}"
            if not (folder / "summary.json").exists():
                train(row, seed, folder)
            summary = json.loads((folder / "summary.json").read_text())
            cost = json.loads((folder / "cost.json").read_text()) if (folder / "cost.json").exists() else {}
            before, after = summary["initial_eval"], summary["final_eval"]
            changes = [f"{before[name]:.2f} to {after[name]:.2f}" for name in ("success_rate", "mean_return")]
            cells = [row, seed, summary["global_step"], *changes, cost.get("seconds", ""), cost.get("peak_gb", "")]
            table.append(f"| {' | '.join(map(str, cells))} |")
    print("\n".join(table))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
