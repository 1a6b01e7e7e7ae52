"""TRL and AgileRL on the speed benchmark's workloads. speed.py runs this in an environment of their own.

Both run in float32 without activation checkpointing, which would slow them, and with no KL penalty, as we do.
`rows` is how many episodes go through the model at once in the update.
"""

import tempfile
from collections.abc import Callable
from importlib import import_module
from itertools import count
from typing import Any

import peft
import torch
import transformers

from workloads import RANK, RATE, STEPS, WORKLOADS, Game, Meter, serve


def lora() -> peft.LoraConfig:
    layers = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    return peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=layers, task_type="CAUSAL_LM")


def trl_rollout(name: str, meter: Meter) -> Callable[[list[Any], Any], dict[str, Any]]:
    """All episodes generate as one batch. Each is trained as one row, with its observations masked."""
    workload, seeds = WORKLOADS[name], count()

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        tokenizer, games = trainer.processing_class, [Game(name) for _ in prompts]
        openings = []
        for game in games:
            chat = [{"role": "system", "content": game.system_prompt}] if game.system_prompt else []
            chat.append({"role": "user", "content": game.reset(seed=next(seeds))[0]})
            openings.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
        completions: list[list[int]] = [[] for _ in games]
        masks: list[list[int]] = [[] for _ in games]
        returns, playing = [0.0] * len(games), list(range(len(games)))
        trainer.model.eval()
        while playing:
            rows = {"input_ids": [openings[n] + completions[n] for n in playing]}
            batch = tokenizer.pad(rows, padding_side="left", return_tensors="pt")
            lengths = {"min_new_tokens": workload.reply, "max_new_tokens": workload.reply}
            replies = trainer.model.generate(**batch, **lengths, do_sample=True, top_k=0, use_cache=True)
            meter.turns += len(playing)
            for n, reply in zip(list(playing), replies[:, -workload.reply :].tolist(), strict=True):
                observation, reward, ended, _, _ = games[n].step(tokenizer.decode(reply))
                between = f"<|im_end|>\n<|im_start|>user\n{observation}<|im_end|>\n<|im_start|>assistant\n"
                heard = [] if ended else tokenizer.encode(between, add_special_tokens=False)
                completions[n] += reply + heard
                masks[n] += [1] * len(reply) + [0] * len(heard)
                returns[n] += reward
                if ended:
                    playing.remove(n)
        trainer.model.train()
        return {
            "prompt_ids": openings,
            "completion_ids": completions,
            "logprobs": None,
            "env_mask": masks,
            "paid": returns,
        }

    return rollout


def trl(model: str, workload: str, iterations: int, rows: int) -> Meter:
    import datasets
    from trl import GRPOConfig, GRPOTrainer

    episodes = WORKLOADS[workload].episodes
    policy = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    meter = Meter(policy)

    class Laps(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            meter.lap()

    with tempfile.TemporaryDirectory() as folder:
        # One optimiser step a batch is TRL's fastest: with more it would run a pass for the old probabilities.
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            beta=0.0,
            learning_rate=RATE,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=episodes // rows,
            num_generations=4,
            max_steps=iterations,
            save_strategy="no",
            report_to=[],
        )
        GRPOTrainer(
            policy,
            reward_funcs=lambda paid, **_: paid,
            args=config,
            train_dataset=datasets.Dataset.from_dict({"prompt": ["play"] * episodes * iterations}),
            processing_class=transformers.AutoTokenizer.from_pretrained(model),
            peft_config=lora(),
            rollout_func=trl_rollout(workload, meter),
            callbacks=[Laps()],
        ).train()
    return meter


def agilerl(model: str, workload: str, iterations: int, rows: int) -> Meter:
    """The loop of its own trainer. Without vLLM, which needs a card, it generates one prompt at a time."""
    # It requires Liger and patches the model with it, even on a CPU, where those Triton kernels cannot run.
    vars(import_module("agilerl"))["HAS_LIGER_KERNEL"] = False
    from agilerl.algorithms.ppo_llm import PPO
    from agilerl.llm_envs import RolloutCollector, RolloutHarness
    from agilerl.rollouts.on_policy import collate_llm_rollouts, collect_rollouts_llm

    shape, tokenizer = WORKLOADS[workload], transformers.AutoTokenizer.from_pretrained(model)
    agent = PPO(
        tokenizer.pad_token_id,
        tokenizer.pad_token,
        model_name=model,
        model_config={"dtype": torch.float32},
        lora_config=lora(),
        device="cpu",
        batch_size=shape.episodes,
        micro_batch_size_per_gpu=rows,
        mini_batch_size=max(rows, shape.episodes // STEPS),
        beta=0.0,
        lr_actor=RATE,
        top_k=0,
        min_output_tokens=shape.reply,
        max_output_tokens=shape.reply,
        max_model_len=4096,
        gradient_checkpointing=False,
        use_liger_loss=False,
        use_separate_reference_adapter=False,
        advantage_granularity="turn",
    )
    meter = Meter(agent.actor.pretrained_model)

    def harness() -> Any:
        game = Game(workload)
        return RolloutHarness.local(game, tokenizer, shape.turns, system_prompt=game.system_prompt or None)

    collector, seed = RolloutCollector(harness, shape.episodes, group_size=1), 0
    for _ in range(iterations):
        ids, masks, turn_ids, rewards, _, seed, *_ = collect_rollouts_llm(
            agent, collector, shape.turns, shape.episodes, seed
        )
        batch = collate_llm_rollouts(ids, masks, turn_ids, rewards, group_size=1)
        agent.learn(batch.experiences(), turn_ids=batch.turn_ids)
        meter.turns = sum(int(own.max()) + 1 for own in turn_ids)
        meter.lap()
    return meter


if __name__ == "__main__":
    serve({"trl": trl, "agilerl": agilerl})
