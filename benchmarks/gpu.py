"""Speed and memory on one card, with random weights in the shapes of Qwen2.5. Needs no download.

python benchmarks/gpu.py --out gpu.json
python benchmarks/gpu.py --sizes tiny --device cpu --turns 2 --contexts 50    # only shows that it runs
"""

import gc
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
import transformers
import tyro
from tokenizers import Tokenizer, models, pre_tokenizers

import ppo_multiturn as ppo
from envs import Pool, RunFolder

Size = Literal["tiny", "0.5B", "1.5B", "7B"]
FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    "tiny": (1000, 64, 128, 2, 4, 2),
    "0.5B": (151936, 896, 4864, 24, 14, 2),
    "1.5B": (151936, 1536, 8960, 28, 12, 2),
    "7B": (152064, 3584, 18944, 28, 28, 4),
}
ENVIRONMENTS, OBSERVATION, REPLY = 8, 100, 24  # with the template's 4, a turn is 128 tokens
TEMPLATE = "{% for m in messages %}t2 {{ m.content }} t3 {% endfor %}{% if add_generation_prompt %}t2{% endif %}"


class Noise(gym.Env[str, str]):
    """Observations that never repeat, so that only an episode's own history is shared."""

    def __init__(self, tokens: int, turns: int) -> None:
        self.tokens, self.turns = tokens, turns

    def observe(self) -> str:
        return " ".join(f"t{id}" for id in self.np_random.integers(4, 1000, self.tokens))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.turn = 0
        return self.observe(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.turn += 1
        return self.observe(), self.np_random.random(), self.turn == self.turns, False, {}


def noise(tokens: int, turns: int) -> "closing[Pool]":
    return closing(Pool(f"{__file__}:Noise", {"tokens": tokens, "turns": turns}, ENVIRONMENTS, seed=1))


def save_random_model(size: Size, folder: str, device: str) -> None:
    shape: dict[str, Any] = dict(zip(FIELDS.split(), SHAPES[size], strict=True))
    # As Llama, the same layers but for three biases: a Qwen config would make AutoTokenizer ignore the one made here.
    config = transformers.LlamaConfig(
        max_position_embeddings=32768, **shape, tie_word_embeddings=size != "7B", eos_token_id=0, pad_token_id=0
    )
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(f"{folder}/model")
    words = Tokenizer(models.WordLevel({f"t{id}" if id else "</s>": id for id in range(config.vocab_size)}, "t1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(f"{folder}/model")


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def plain_rollout(agent: ppo.Agent, pool: Pool, turns: int) -> None:
    """What most people write: at every turn, `generate` on padded rows of the whole history."""
    for _ in range(turns):
        ids, mask = agent.pad(
            [agent.prompter.context(episode.messages, [], 0) for episode in pool.episodes], side="left"
        )
        rows = agent.model.generate(input_ids=ids, attention_mask=mask, do_sample=True, top_k=0, max_new_tokens=REPLY)
        pool.step([{"content": agent.prompter.reply_text(row)} for row in rows[:, ids.shape[1] :].tolist()])


def decoding_speed(agent: ppo.Agent, context: int) -> float:
    """Tokens a second over all rows, without the time to read the contexts."""
    times, counts = [], []
    with noise(context, turns=1) as pool:
        for agent.args.max_new_tokens in 1, 65:
            started = time.perf_counter()
            counts.append(sum(len(turn.candidates[0]) for turn, _ in agent.act(pool.episodes, ppo.PrefixTree())))
            times.append(time.perf_counter() - started)
    return (counts[1] - counts[0]) / (times[1] - times[0])


def measure(args: ppo.Args, contexts: tuple[int, ...], row: dict[str, Any]) -> None:
    """Fills `row` as it goes, so that running out of memory keeps the earlier figures."""
    with noise(OBSERVATION, args.num_steps) as pool:
        agent, optimizer, _ = ppo.build(ppo.resolve(args, pool), RunFolder(args.run_dir, None))
        ppo.collect(agent, pool, 1)  # warms the kernels up
    with noise(OBSERVATION, args.num_steps) as pool:
        metrics, _ = ppo.iterate(agent, optimizer, pool, ppo.Progress(0.0, None))
        row |= {"turns/s": metrics["charts/SPS"], "initial log-ratio": metrics["losses/initial_log_ratio"]}
        row["peak GB"] = torch.cuda.max_memory_allocated() / 2**30 if agent.device.type == "cuda" else None
        for name, rollout in ("rollout", ppo.collect), ("plain rollout", plain_rollout):
            row[f"{name} turns/s"] = (
                ENVIRONMENTS * args.num_steps / seconds(partial(rollout, agent, pool, args.num_steps))
            )
    for context in contexts:
        row[f"tokens/s at {context}"] = decoding_speed(agent, context)


def main(
    sizes: tuple[Size, ...] = ("0.5B", "1.5B", "7B"),
    quantizations: tuple[Literal["nf4", "none"], ...] = ("nf4", "none"),
    caps: tuple[int, ...] = (8, 12, 24),
    turns: int = 16,
    contexts: tuple[int, ...] = (2000, 8000),
    micro_batch_tokens: int = 2048,
    activation_checkpointing: bool = True,
    device: Literal["cuda", "cpu"] = "cuda",
    out: Path | None = None,
) -> list[dict[str, Any]]:
    """Each setting runs under the caps (in GB) in turn, until all of it fits in one."""
    rows: list[dict[str, Any]] = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            if device == "cuda":
                torch.cuda.set_per_process_memory_fraction(1.0)
            save_random_model(size, folder, device)
            for quantization, cap in product(quantizations, caps):
                setting = {"size": size, "quantization": quantization}
                if any(row.items() >= (setting | {"fits": True}).items() for row in rows):
                    continue
                gc.collect()
                if device == "cuda":
                    torch.cuda.empty_cache()
                    torch.cuda.reset_peak_memory_stats()
                    card = torch.cuda.get_device_properties().total_memory
                    torch.cuda.set_per_process_memory_fraction(min(1.0, cap * 2**30 / card))
                args = ppo.Args(model=f"{folder}/model", quantization=quantization, device=device, run_dir=folder)
                args.num_envs, args.num_steps, args.max_new_tokens = ENVIRONMENTS, turns, REPLY
                args.max_context_tokens, args.micro_batch_tokens = max(*contexts, 128 * turns) + 8, micro_batch_tokens
                args.env_id, args.activation_checkpointing = "Noise", activation_checkpointing
                rows.append(setting | {"cap GB": cap, "fits": True})
                try:
                    measure(args, contexts, rows[-1])
                except torch.OutOfMemoryError:
                    rows[-1]["fits"] = False
                print(", ".join(f"{key} {f'{x:.4g}' if isinstance(x, float) else x}" for key, x in rows[-1].items()))
                if out:
                    out.write_text(json.dumps(rows, indent=2) + "\n")
    return rows


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
