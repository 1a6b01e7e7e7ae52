"""Run by torchrun for test_torchrun.py: a script, after which each process saves what it holds."""

import sys
from importlib import import_module
from pathlib import Path

import torch

from envs.pool import ranks
from envs.run import settings

script = import_module(sys.argv.pop(1))
args, seen, optimizer_step = (
    settings.parse(script.Args, sys.argv[1:]),
    {"steps": [], "reduces": 0},
    script.optimizer_step,
)
backward, all_reduce = script.backward, torch.distributed.all_reduce


def noted_backward(agent, minibatch, *inputs):
    weights = {name: weight.detach().clone() for name, weight in agent.named_parameters() if weight.requires_grad}
    turns = [vars(turn) | {"following": None} for turn in minibatch]
    seen["steps"].append({"before": weights, "turns": turns, "packs": len(list(agent.packs(minibatch)))})
    return backward(agent, minibatch, *inputs)


def noted_optimizer_step(agent, optimizer):
    norm = optimizer_step(agent, optimizer)
    seen["steps"][-1]["gradient"] = torch.cat([w.grad.flatten() for w in agent.parameters() if w.requires_grad])
    seen["weights"] = torch.cat([weight.detach().flatten() for weight in agent.parameters() if weight.requires_grad])
    return norm


def counted_reduce(tensor):
    seen["reduces"] += 1
    all_reduce(tensor)


script.backward, script.optimizer_step, torch.distributed.all_reduce = (
    noted_backward,
    noted_optimizer_step,
    counted_reduce,
)
script.cli()
assert not torch.distributed.is_initialized(), "an open process group can abort the interpreter's exit"
torch.save(seen, Path(args.run_dir).with_name(f"rank{ranks.rank}.pt"))
