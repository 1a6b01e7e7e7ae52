"""NLPO: PPO that may only say the tokens in the top-p set of a delayed copy of the policy.

python examples/nlpo.py --env-id examples/sentiment.py:reviews --model distilbert/distilgpt2 \
    --quantization none --max-new-tokens 16 --num-envs 32 --num-steps 1 --total-timesteps 800 \
    --learning-rate 5e-4 --kl-coef 0.03

It takes the flags of ppo_multiturn.py and replaces its agent, for causal models that generate. The
mask is not saved: the adapter is the unmasked policy, and a resumed run starts with a fresh copy.
The paper: https://arxiv.org/abs/2210.01241
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.func import functional_call

import ppo_multiturn as ppo
from envs import UsageError, override


@dataclass
class Args(ppo.Args):
    """Train a language model with NLPO."""

    top_p: float = 0.9
    """the delayed copy's likeliest tokens are allowed, up to this much of its probability"""
    delay: int = 5
    """iterations between updates of that copy"""

    def __post_init__(self) -> None:
        if not 0 < self.top_p <= 1 or self.delay < 1:
            raise UsageError("--top-p must be above 0 and at most 1, and --delay at least 1.")


def nucleus(logits: Tensor, top_p: float) -> Tensor:
    """(rows, vocabulary): whether a token is in the smallest set of probability `top_p`."""
    probabilities, order = logits.float().softmax(-1).sort(-1, descending=True)
    return torch.zeros_like(order, dtype=torch.bool).scatter(
        -1, order, probabilities.cumsum(-1) - probabilities < top_p
    )


class Agent(ppo.Agent):
    args: Args

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        if self.scoring or self.seq2seq:
            raise UsageError("NLPO needs a causal model and --action-mode generate.")
        # The mask under which each token was sampled.
        self.allowed = WeakKeyDictionary[ppo.Turn, list[Tensor]]()
        self.delayed: dict[str, Tensor] = {}  # while empty, the copy is the policy itself
        self.masking = True

    def generate(self, wave: list[ppo.Turn], tree: ppo.PrefixTree, greedy: bool) -> None:
        """The policy and its delayed copy decode side by side, each with its own cache."""
        ids, mask = self.pad([turn.context for turn in wave], side="left")
        cache: Any = None
        delayed_cache: Any = None
        for turn in wave:
            turn.candidates, self.allowed[turn] = ((),), []
        for step in range(self.args.max_new_tokens or 0):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            inputs = {"attention_mask": mask, "position_ids": positions}
            hidden, cache = self.trunk(ids, cache, use_cache=True, **inputs)
            inputs |= {"input_ids": ids, self.cache_name: delayed_cache}
            delayed = functional_call(self.model, self.delayed, (), inputs | {"use_cache": True, "logits_to_keep": 1})
            delayed_cache = delayed[self.cache_name]
            allowed = nucleus(delayed.logits[:, -1], self.args.top_p)
            logprobs = self.next_token_logprobs(hidden[:, -1])
            logprobs = logprobs.masked_fill(~allowed, -1e9).log_softmax(-1)
            ids = self.sample(logprobs, greedy)[:, None]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            going = [
                row for row, turn in enumerate(wave) if not step or not self.prompter.has_ended(turn.candidates[0])
            ]
            for row in going:
                turn = wave[row]
                turn.value = turn.value if step else self.values([turn], hidden[row, -1:]).item()
                turn.candidates = ((*turn.candidates[0], int(ids[row])),)
                turn.logprobs = torch.cat([turn.logprobs, logprobs[row, ids[row]].cpu()])
                self.allowed[turn].append(allowed[row])
            if not going:
                break

    def forward(self, pack: list[ppo.Turn], tree: Any = None) -> tuple[list[Tensor], list[Tensor], Tensor]:
        self.pack_masks = [allowed for turn in pack for allowed in self.allowed.get(turn, [])]
        return super().forward(pack, tree)

    def token_logprobs(self, hidden: Tensor, nodes: list[int], targets: list[int]) -> Tensor:
        """Training sees the same masks as sampling did, so the first ratio is 1."""
        logprobs = self.next_token_logprobs(hidden[nodes])
        if self.masking:
            logprobs = logprobs.masked_fill(~torch.stack(self.pack_masks), -1e9).log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs).sum(-1)
        return torch.stack([logprobs[range(len(targets)), targets], entropy])

    @contextmanager
    def starting_policy(self) -> Iterator[None]:
        """KL is measured to the whole starting model, not to a masked one."""
        with super().starting_policy():
            self.masking = False
            yield
            self.masking = True


def iterate(agent: Agent, optimizer: Any, pool: Any, progress: ppo.Progress, inner: Any = ppo.iterate) -> Any:
    if progress.iteration % agent.args.delay == 0 or not agent.delayed:
        agent.delayed = ppo.copy_weights(agent.adapter)
    return inner(agent, optimizer, pool, progress)


if __name__ == "__main__":
    override(ppo, Args=Args, Agent=Agent, iterate=iterate)
    ppo.cli()
