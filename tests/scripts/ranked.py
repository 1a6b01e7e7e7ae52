"""Run by torchrun for test_torchrun.py: a script, after which each process saves what it holds."""

import sys
from importlib import import_module
from pathlib import Path

import torch

from envs.pool import ranks
from envs.run import settings

script = import_module(sys.argv.pop(1))
args, optimizer_step = settings.parse(script.Args, sys.argv[1:]), script.optimizer_step
seen = {"steps": [], "fits": [], "reduces": 0}
backward, all_reduce = script.backward, torch.distributed.all_reduce


def noted_backward(agent, minibatch, *inputs):
    weights = {name: weight.detach().clone() for name, weight in agent.named_parameters() if weight.requires_grad}
    turns = [vars(turn) | {"following": None} for turn in minibatch]
    seen["steps"].append({"before": weights, "turns": turns, "packs": len(list(agent.packs(minibatch)))})
    return backward(agent, minibatch, *inputs)


def noted_optimizer_step(agent, optimizer):
    norm = optimizer_step(agent, optimizer)
    gradient = torch.cat([weight.grad.flatten() for weight in agent.parameters() if weight.grad is not None])
    if all(weight.grad is None for weight in agent.adapter.values()):
        seen["fits"].append(gradient)
    else:
        seen["steps"][-1]["gradient"] = gradient
    seen["weights"] = torch.cat([tensor.flatten() for tensor in agent.state_dict().values()])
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
