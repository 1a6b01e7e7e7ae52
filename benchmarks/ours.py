"""ppo_multiturn.py on the speed benchmark's workloads. speed.py runs this in a process of its own."""

import time
from contextlib import closing
from typing import Any

import torch

import ppo_multiturn as ppo
from envs import Pool, RunFolder
from workloads import RANK, RATE, STEPS, WORKLOADS, Game, Meter, serve

GAME = f"{Game.__init__.__code__.co_filename}:Game"


def matmul_rate() -> float:
    """FLOP a second of large float32 products, at the best of several tries."""
    square, times = torch.randn(2048, 2048), []
    for _ in range(6):
        started = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def needed_flop(agent: ppo.Agent, turns: list[ppo.Turn]) -> int:
    """What a minibatch cannot do without: each distinct token once, attending to its own ancestors only."""
    tree, depths, read = ppo.PrefixTree(), dict[int, int](), set[int]()
    for turn in turns:
        for action in turn.candidates:
            path = tree.add(turn.context + action[:-1])
            depths |= {node: depth for depth, node in enumerate(path, 1)}
            read |= set(path[-len(action) :])
    layers = [weight for name, weight in agent.model.named_parameters() if ".layers." in name and weight.ndim == 2]
    # Forward and the inputs' gradient for every weight, and its own gradient for the adapter's.
    for_a_token = sum((6 if weight.requires_grad else 4) * weight.numel() for weight in layers)
    for_a_key = 12 * agent.config.num_hidden_layers * agent.config.hidden_size
    head = 4 * agent.model.get_output_embeddings().weight.numel()
    return int(len(depths) * for_a_token + sum(depths.values()) * for_a_key + len(read) * head)


def ours(model: str, workload: str, iterations: int, share: bool = True, episodes: int = 0, **flags: Any) -> Meter:
    shape = WORKLOADS[workload]
    envs, steps = (episodes or shape.episodes, shape.turns) if shape.observation else (episodes or 32, 2)
    args = ppo.Args(GAME, model=model, quantization="none", device="cpu", lora_rank=RANK, learning_rate=RATE, **flags)
    args.num_envs, args.num_steps, args.num_minibatches = envs, steps, min(STEPS, envs)
    args.max_new_tokens, args.max_context_tokens, args.anneal, args.ent_coef = shape.reply, 4096, False, 0.0
    with closing(Pool(GAME, {"name": workload}, envs, seed=0)) as pool:
        agent, optimizer, _ = ppo.build(ppo.resolve(args, pool), RunFolder("none", None))
        agent.shares &= share
        vars(agent.prompter)["has_ended"] = lambda _: False
        rate, backward, update = matmul_rate(), ppo.backward, ppo.update
        minibatches: list[list[ppo.Turn]] = []
        seconds: list[float] = []

        def noted_backward(agent: ppo.Agent, minibatch: list[ppo.Turn], ent_coef: float) -> dict[str, float]:
            minibatches.append(minibatch)
            return backward(agent, minibatch, ent_coef)

        def timed_update(*inputs: Any) -> dict[str, float]:
            started, metrics = time.perf_counter(), update(*inputs)
            seconds.append(time.perf_counter() - started)
            return metrics

        vars(ppo).update(backward=noted_backward, update=timed_update)
        meter, progress = Meter(agent.model), ppo.Progress(0.0, None)
        for _ in range(iterations):
            ppo.iterate(agent, optimizer, pool, progress)
            meter.turns = envs * steps
            meter.lap()
            meter.laps[-1]["matmul share"] = (
                sum(needed_flop(agent, turns) for turns in minibatches) / seconds[-1] / rate
            )
            minibatches.clear()
            meter.started = time.perf_counter()
    return meter


if __name__ == "__main__":
    serve({"cleanturn": ours})
