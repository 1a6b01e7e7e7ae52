"""Rerun the results of docs/ppo_offline.md. Finished runs are kept and unfinished ones resume.

python benchmarks/offline.py --rows babyai guess --seeds 1 2 3
"""

import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import tyro

from envs import Pool
from envs.logs.recording import play
from learning import train

BABYAI, GUESS = "BabyAI-GoToRedBallNoDists-v0", "GuessNumber-v0"
SMOL = "--model HuggingFaceTB/SmolLM2-135M-Instruct --quantization none --micro-batch-tokens 384"
TUNED = "--gae-lambda 0.5 --kl-coef 0.01 --max-weight 5"  # on seed 101
FILTERED = "--min-return 0.001 --ppo-rounds 0"  # in these games only a win pays
FILTERED_RATE = {BABYAI: 1e-3, GUESS: 4e-4}  # those of PPO, as the gentler rate of cloning leaves it undertrained


@dataclass
class Setting:
    env_id: str
    turns: int
    flags: str = ""
    ppo_flags: str = ""
    random_share: float = 1.0
    bare: bool = False  # without `logprob` and `actions`, as outside logs come


Row = Literal["babyai", "guess", "guess-bare", "guess-expert"]
ROWS: dict[Row, Setting] = {
    "babyai": Setting(BABYAI, 20_000),
    "guess": Setting(GUESS, 5000, SMOL, f"{TUNED} --ppo-rounds 6 --patience 6"),
    "guess-bare": Setting(GUESS, 5000, SMOL, TUNED, bare=True),
    "guess-expert": Setting(GUESS, 2000, SMOL, random_share=0.3),
}


def write_log(setting: Setting, seed: int, path: Path) -> None:
    turns = 0
    with closing(Pool(setting.env_id, {}, 1, seed)) as pool, path.open("w", encoding="utf-8") as file:
        for episode in play(pool, "expert", setting.random_share, seed):
            for reply in episode.replies if setting.bare else ():
                del reply["logprob"], reply["actions"]
            file.write(json.dumps(episode.record()) + "\n")
            if (turns := turns + len(episode.replies)) >= setting.turns:
                return


def run(script: str, folder: Path, *flags: object) -> Any:
    train(script, folder, *flags)
    return json.loads((folder / "summary.json").read_text())


def compare(row: Row, seed: int, out: Path) -> tuple[Any, Any]:
    """The summaries of offline PPO and of filtered cloning, on one log."""
    setting, log = ROWS[row], out / f"{row}-{seed}.jsonl"
    write_log(setting, seed, log)
    training = ["--data", log, "--seed", seed, *setting.flags.split()]
    evaluation = ["--env-id", setting.env_id, "--eval-episodes", 500]
    ppo = run("ppo_offline.py", out / f"{row}-ppo-{seed}", *training, *setting.ppo_flags.split(), *evaluation)
    filtering = [*FILTERED.split(), "--learning-rate", FILTERED_RATE[setting.env_id]]
    # Trained without an environment, which spares a second evaluation of the untrained model.
    run("ppo_offline.py", filtered := out / f"{row}-filtered-{seed}", *training, *filtering)
    flags = ["--init-adapter", filtered / "adapter", "--total-timesteps", 0, "--seed", seed, *evaluation]
    return ppo, run("ppo_multiturn.py", out / f"{row}-filtered-eval-{seed}", *flags)


def main(rows: tuple[Row, ...] = ("babyai",), seeds: tuple[int, ...] = (1, 2, 3), out: Path = Path("runs")) -> None:
    out.mkdir(parents=True, exist_ok=True)
    table = ["| row | figure | log | cloning | filtered cloning | offline PPO | round kept |", "| --- " * 7 + "|"]
    for row in rows:
        runs = [compare(row, seed, out) for seed in seeds]
        results = [(ppo["data"], ppo["bc_eval"], filtered["final_eval"], ppo["final_eval"]) for ppo, filtered in runs]
        for figure in "success_rate", "mean_return":
            columns = [[result[figure] for result in column] for column in zip(*results, strict=True)]
            cells = [f"{mean(column):.3f} ({', '.join(f'{value:.3f}' for value in column)})" for column in columns]
            kept = ", ".join(str(ppo["kept_round"]) for ppo, _ in runs)
            table.append(f"| {' | '.join([row, figure, *cells, kept])} |")
    print("\n".join(table))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
