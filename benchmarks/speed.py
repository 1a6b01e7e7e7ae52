"""Turns a second, tokens and memory against TRL and AgileRL, on the CPU. docs/performance.md gives the method.

python benchmarks/speed.py --out speed.json
"""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, Literal

import tyro

HERE = Path(__file__).parent
PEERS = ("trl==1.20.0", "agilerl[cpu-llm]==2.58.0")
Name = Literal["blackjack", "history", "actions", "one-turn", "growth"]
GENERATE, SCORE = {"action_mode": "generate"}, {"action_mode": "score"}
SMALL = {"micro_batch_tokens": 320}  # suits a CPU, whose attention is slow
# For each workload, each contestant's settings. `rows` is a peer's micro-batch, in episodes.
FIELDS: dict[Name, dict[str, dict[str, Any]]] = {
    "blackjack": {
        "cleanturn": GENERATE | SMALL,
        "cleanturn, scoring": SCORE | SMALL,
        "cleanturn, sharing off": GENERATE | SMALL | {"share": False},
        "trl": {"rows": 5},
        "agilerl": {"rows": 5},
    },
    "history": {
        "cleanturn": GENERATE,
        "cleanturn, checkpointing": GENERATE | {"activation_checkpointing": True},
        "cleanturn, sharing off": GENERATE | {"share": False},
        "trl": {"rows": 1},
        "agilerl": {"rows": 1},
    },
    "actions": {  # unshared, a turn is 30 rows, and a full batch would take most of an hour
        "cleanturn": SCORE | SMALL,
        "cleanturn, sharing off": SCORE | {"share": False, "episodes": 1},
    },
    "one-turn": {
        "cleanturn": GENERATE | SMALL,
        "cleanturn, sharing off": GENERATE | SMALL | {"share": False},
        "trl": {"rows": 8},
        "agilerl": {"rows": 8},
    },
    "growth": {f"cleanturn, {turns} turns": GENERATE | {"workload": f"history-{turns}"} for turns in (4, 40)},
}


def install_peers(folder: Path) -> Path:
    """With the torch that we run on, so that both sides have the same kernels."""
    python, torch = folder / "bin/python", f"torch=={version('torch').split('+')[0]}"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in [torch], [torch, *PEERS]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (folder / "installed").touch()
    return python


def measure(name: str, settings: dict[str, Any], peers: Path) -> list[dict[str, float]]:
    contestant = name.split(",")[0]
    python, script = (sys.executable, "ours.py") if contestant == "cleanturn" else (install_peers(peers), "peers.py")
    request = json.dumps(settings | {"contestant": contestant})
    result = subprocess.run([python, HERE / script, request], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{name} failed on {settings['workload']}:\n{result.stderr[-3000:]}")
    return list(json.loads(result.stdout.splitlines()[-1]))


def main(
    workloads: tuple[Name, ...] = tuple(FIELDS),
    without: tuple[str, ...] = (),
    repeats: int = 3,
    slow_repeats: int = 1,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    peers: Path = Path("runs/peers"),
    out: Path | None = None,
) -> list[dict[str, Any]]:
    """Each contestant runs alone, in a new process.

    Args:
        workloads: which to run
        without: leave out the contestants whose names hold one of these
        repeats: iterations of each; the table gives their median and range
        slow_repeats: the same for AgileRL and for sharing off, which take several times as long
        model: a model in the shape of Llama, with the ChatML template
        peers: a folder for the peers' virtual environment
        out: a JSON file for every iteration's figures
    """
    print("| workload | contestant | turns/s | range | tokens/turn | peak MB | matmul share |\n" + "| --- " * 7 + "|")
    results = []
    for workload in workloads:
        for name, own in FIELDS[workload].items():
            if any(part in name for part in without):
                continue
            iterations = slow_repeats if name == "agilerl" or "share" in own else repeats
            laps = measure(name, {"model": model, "workload": workload, "iterations": iterations} | own, peers)
            results.append({"workload": workload, "contestant": name, "settings": own, "iterations": laps})
            speeds, tokens = [lap["turns/s"] for lap in laps], median(lap["tokens/turn"] for lap in laps)
            share = f"{median(lap['matmul share'] for lap in laps):.0%}" if "matmul share" in laps[0] else ""
            cells = (
                f"{median(speeds):.3g} | {min(speeds):.3g} to {max(speeds):.3g} | {tokens:.0f} | {laps[-1]['MB']:.0f}"
            )
            print(f"| {workload} | {name} | {cells} | {share} |", flush=True)
            if out:
                out.write_text(json.dumps(results, indent=1) + "\n")
    return results


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
