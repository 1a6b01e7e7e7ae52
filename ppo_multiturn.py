"""Online PPO for a language-model agent that acts over many turns, with a quantised LoRA policy.

    python ppo_multiturn.py
    python ppo_multiturn.py --model HuggingFaceTB/SmolLM2-135M-Instruct --env-id GuessNumber-v0

The papers
- PPO, the clipped objective: https://arxiv.org/abs/1707.06347
- GAE, the advantage estimate: https://arxiv.org/abs/1506.02438
- GLAM, a policy that scores listed actions: https://arxiv.org/abs/2302.02662
- The log-barrier bonus, which keeps every action in play: https://arxiv.org/abs/1908.00261
- Value targets in units of their own spread: https://arxiv.org/abs/1602.07714
- The KL penalty in the reward, and its controller: https://arxiv.org/abs/1909.08593
- LoRA, https://arxiv.org/abs/2106.09685, on 4-bit weights: https://arxiv.org/abs/2305.14314

Where this departs from textbook PPO and from token-level RLHF, and why
- A turn is the step. It has one reward, value and advantage, so no reward can land on the wrong
  token and a long observation cannot dilute credit. A generated reply is clipped token by token.
- Where the environment lists actions, the policy is a softmax over them, so no reply is invalid.
- Exploration is paid by the mean log-probability of the listed actions, not by their entropy. A
  pretrained model is often almost certain, and there the entropy's gradient vanishes. The bonus
  falls to zero over the run. Free text gets none by default, since it would pay for chatter.
- The critic is a small head on the policy's trunk, and the reference policy is a copy of the
  adapter, so there is one model in memory.
- The critic is fitted after the update, on hidden states that are standardised because they barely
  differ between turns. Its loss never trains the trunk. An adapter that comes without a critic is
  held still while one warms up.
- The size of rewards changes nothing. The critic predicts in units of the returns' spread, and
  advantages are normalised, with a floor in those units so that its noise is not blown up.
- Minibatches keep an episode's turns together, because they share their tokens.
- A context that is too long keeps the instructions and the task, and loses its oldest turns.

The map
    Args
    The algorithm: the policy and critic, collecting, advantages, the loss, the update, fitting
        the critic, the loop
    The appendix: prompts, loading, the prefix tree, decoding, checkpoints, torchrun, setting up

`ranks.join` gathers a list from all of torchrun's processes. With one process it is just `list`.
docs/ppo_multiturn.md explains every flag and metric, and docs/variants.md how to change this file.
"""

import bisect
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import signature
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path
from typing import Any, Literal

import numpy as np
import peft
import torch
import transformers
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor, distributed, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Adam, Optimizer
from torch.utils.checkpoint import checkpoint

try:
    from envs import Dashboard, Episode, Message, Pool, RunFolder, command, compat, parse_kwargs
    from envs.chat.layout import Layout
    from envs.episodes import Tool
    from envs.errors import EnvironmentFailure, UsageError, loading, opening
    from envs.pool import ranks
    from envs.run import settings
    from envs.run.flags import Flags, Saved
except ImportError as error:
    error.add_note("If a folder of yours named envs hides cleanturn's, run this with: python -P")
    raise


@dataclass
class Args(Flags):
    """Train a language model to act in a multi-turn text environment with PPO."""

    # A `Saved` flag is stored with the adapter. --init-adapter restores it, unless it names code.

    # The task
    env_id: Saved[str] = "BabyAI-GoToRedBallNoDists-v0"
    """a registered id, module:Id-v0, or path/to/file.py:ClassName"""
    env_kwargs: Saved[str] = "{}"
    """a JSON object of arguments for the environment"""
    env_workers: int = 0
    """processes that run the environments, at most one each; 0 runs them in this one"""
    env_timeout: float = 120
    """seconds that a step or reset may take in a worker before it is restarted"""

    # The policy
    model: Saved[str] = "google/flan-t5-small"
    """a Hugging Face causal or encoder-decoder model, by name or folder"""
    quantization: Saved[Literal["nf4", "int8", "none"]] = "nf4"
    """how the frozen weights are stored"""
    lora_rank: int = 16
    """rank of a new adapter, which sits on every linear layer"""
    init_adapter: str | None = None
    """start from this adapter folder; the settings saved with it become the defaults"""
    action_mode: Saved[Literal["auto", "score", "generate"]] = "auto"
    """score the listed actions, or generate free text; auto scores if actions are listed"""
    length_normalize: Saved[bool] = False
    """score an action by its mean token log-probability, not the sum"""
    chat_template: str | None = None
    """a Jinja template in place of the model's; by default what the environment asks for"""
    chat_template_kwargs: Saved[str] = "{}"
    """a JSON object of options for the template, such as {"enable_thinking": false}"""
    history_turns: Saved[int | None] = None
    """earlier turns in the context, -1 for all; by default as the environment asks, or all"""
    max_context_tokens: Saved[int] = 2048
    """a longer context loses its oldest turns"""
    max_observation_tokens: Saved[int | None] = None
    """a longer observation loses its middle"""
    max_new_tokens: Saved[int | None] = None
    """length cap of a generated reply; by default what the environment asks for, or 64"""
    stop: Saved[tuple[str, ...]] = ()
    """strings that end a generated reply"""

    # The batch
    total_timesteps: int = 2304
    """turns to train on, over all environments; 0 only evaluates"""
    num_envs: int = 16
    """environments played side by side"""
    num_steps: int = 8
    """turns that each environment plays in an iteration"""
    num_minibatches: int = 4
    """optimiser steps in one pass over an iteration's turns"""
    update_epochs: int = 1
    """passes over an iteration's turns"""

    # PPO
    learning_rate: float | None = None
    """the adapter's learning rate; by default 1e-4, or 5e-4 for an encoder-decoder model"""
    critic_learning_rate: float = 1e-3
    """the value head's learning rate"""
    critic_warmup: int | None = None
    """iterations in which only the critic learns; by default 3 if --init-adapter has none"""
    gamma: Saved[float] = 0.99
    """discount for each turn"""
    gae_lambda: float = 0.8
    """0 trusts the critic after one turn; 1 waits for the real rewards"""
    reward_scale: Saved[float] = 1.0
    """multiplies rewards, which matters only beside --kl-coef"""
    clip_coef: float = 0.2
    """how far a probability ratio may move before it earns nothing more"""
    ent_coef: float | None = None
    """weight of the exploration bonus; by default 0.3 when scoring, and 0 when generating"""
    anneal: bool = True
    """lower the learning rate and the exploration bonus over the run"""
    vf_coef: float = 0.5
    """0 trains no critic; other weights differ little, as the critic takes steps of its own"""
    max_grad_norm: float = 1.0
    """gradients are scaled down to this norm"""
    target_kl: float | None = None
    """end an iteration's update once the policy has moved this far from the one that played"""
    kl_coef: float = 0.0
    """penalty on KL to the starting policy, taken from each turn's reward"""
    adaptive_kl: float | None = None
    """adapt that penalty so that KL to the starting policy stays near this many nats a turn"""

    # The machine
    device: str = "auto"
    """cpu, cuda or cuda:N; auto takes a card if there is one"""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """of the arithmetic; auto is bfloat16 on a card that has it, else float32"""
    micro_batch_tokens: int = 1024
    """tokens in one pass through the model; changes memory and speed, not the gradient"""
    activation_checkpointing: bool = False
    """recompute activations in the backward pass: far less memory, more time"""

    # The run
    seed: int = 1
    """seeds the adapter, the sampling and the training episodes"""
    eval_episodes: int = 100
    """episodes played before and after training; 0 skips both"""
    eval_every: int = 0
    """iterations between validations, whose best adapter is kept too; 0 is never"""
    eval_greedy: bool = False
    """evaluate the most likely action instead of sampling"""
    run_dir: str | None = None
    """a new folder for logs, checkpoint and adapter; by default one under runs/"""
    resume: str | None = None
    """continue the run in this folder, with its settings"""
    save_every: int = 5
    """iterations between checkpoints"""
    track: bool = False
    """also log to Weights & Biases"""

    @property
    def adapter_dir(self) -> Path | None:
        """The adapter to open, if this run does not make a new one."""
        if self.resume:
            return Path(self.resume, "adapter")
        return Path(self.init_adapter) if self.init_adapter else None


# ------------------------------------- The policy and critic --------------------------------------

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Turn:
    """One step of one environment: what the model saw, what it did, and what that was worth."""

    # What the model reads
    context: Tokens
    candidates: tuple[Tokens, ...] = ()  # scoring: every listed action; generating: the reply
    overflowed: bool = False  # the context lost history
    shortened: bool = False  # its observation was cut

    # What the agent did. A decision is the whole action when scoring, one token when generating.
    taken: slice = field(default_factory=lambda: slice(None))  # its part of the policy's logprobs
    logprobs: Tensor = field(default_factory=Tensor)  # (decisions,) under the old policy
    value: float = 0.0

    # What came of it
    reward: float = 0.0
    reply: Message = field(default_factory=dict)  # its entry in the episode log
    done: bool = False
    next_value: float = 0.0  # stays 0 after termination

    # What is learned from it
    advantage: float = 0.0
    target: float = 0.0  # the estimated return, which the critic learns


def make_critic(width: int) -> nn.Module:
    """The critic's layers, from a hidden state to one number. They start by predicting 0."""
    output = nn.Linear(256, 1)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256), nn.Tanh(), output)


class Critic(nn.Sequential):
    """A value head. Online training calibrates it, so that its layers see inputs and outputs of
    unit size. Until then it is just those layers."""

    state_mean: Tensor
    state_std: Tensor
    return_mean: Tensor
    return_std: Tensor
    returns_seen: Tensor

    def __init__(self, head: nn.Module, width: int) -> None:
        super().__init__(*(head if isinstance(head, nn.Sequential) else [head]))
        self.register_buffer("state_mean", torch.zeros(width))
        self.register_buffer("state_std", torch.ones(width))
        self.register_buffer("return_mean", torch.tensor(0.0))
        self.register_buffer("return_std", torch.tensor(1.0))
        self.register_buffer("returns_seen", torch.tensor(0))

    def forward(self, states: Tensor) -> Tensor:
        if self.returns_seen:
            # Detached, since dividing by a small spread would amplify the trunk's gradient.
            states = (states.detach() - self.state_mean) / self.state_std
        return self.as_returns(super().forward(states))  # (turns, width) -> (turns, 1)

    def as_returns(self, outputs: Tensor) -> Tensor:
        return self.return_mean + self.return_std * outputs


class ActorCritic(nn.Module):
    """The policy and the critic as PPO sees them: it plays by `act` and learns by `forward`."""

    # `Agent`, in the appendix, puts a language model under this class and supplies these.
    args: Args
    device: torch.device
    rng: torch.Generator
    scoring: bool  # whether it scores listed actions, or generates text
    critic: Critic
    adapter: dict[str, nn.Parameter]  # the policy's trainable weights
    reference: dict[str, Tensor]  # those as they began, which `starting_policy` swaps in
    starting_policy: Callable[[], AbstractContextManager[None]]
    observe: Callable[[Episode], Turn]  # tokenises an episode's context and listed actions
    packs: Callable[[list[Any]], Iterator[list[Any]]]  # groups turns into passes that fit in memory
    # One pass: each context's last state, (turns, width); each turn's token log-probabilities,
    # (candidates, tokens); and each turn's token entropies.
    read: Callable[..., tuple[Tensor, list[Tensor], list[Tensor]]]
    score: Callable[..., list[tuple[Tensor, float]]]  # calls `forward`, once for equal turns
    write: Callable[..., list[str]]  # samples replies, and fills in their turns

    def forward(
        self, pack: list[Turn], tree: "PrefixTree | None" = None
    ) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Each turn's log-probabilities, the entropy of each of its decisions, and its value."""
        states, token_logprobs, token_entropies = self.read(pack, tree)
        values = self.values(pack, states)  # (turns,)
        if not token_logprobs:  # turns without actions, whose values alone are wanted
            return [], [], values

        logprobs, entropies = [], []
        for turn, tokens, entropy in zip(pack, token_logprobs, token_entropies, strict=True):
            if self.scoring:
                policy = self.policy(turn, tokens)  # (candidates,)
                logprobs.append(policy)
                entropies.append(-(policy.exp() * policy).sum(0, keepdim=True))  # (1,)
            else:
                logprobs.append(tokens[0])  # (tokens,)
                entropies.append(entropy)  # (tokens,)
        return logprobs, entropies, values

    def policy(self, turn: Turn, token_logprobs: Tensor) -> Tensor:
        """A softmax over the listed actions, each scored by the log-probability of its text."""
        scores = token_logprobs.sum(1)  # (candidates, tokens) -> (candidates,); padding is 0
        if self.args.length_normalize:
            scores = scores / scores.new_tensor([len(action) for action in turn.candidates])
        return scores.log_softmax(0)

    def values(self, turns: list[Turn], states: Tensor) -> Tensor:
        """The critic reads the context's last hidden state, so it never sees the action."""
        values: Tensor = self.critic(states.float())
        return values.squeeze(-1)  # (turns,)

    @torch.no_grad()
    def act(
        self, episodes: list[Episode], tree: "PrefixTree", greedy: bool = False
    ) -> list[tuple[Turn, Message]]:
        """Answer each episode: the turn to learn from, and the reply for the environment."""
        turns = [self.observe(episode) for episode in episodes]
        answers: list[tuple[Turn, Message]] = []
        if not self.scoring:
            for turn, text in zip(turns, self.write(turns, tree, greedy), strict=True):
                answers.append((turn, {"content": text}))
            return answers

        scored = self.score(turns, tree)
        for turn, episode, (policy, value) in zip(turns, episodes, scored, strict=True):
            if greedy:
                choice = int(policy.argmax())
            else:
                choice = int(policy.exp().multinomial(1, generator=self.rng))
            turn.taken = slice(choice, choice + 1)
            turn.logprobs = policy[turn.taken].cpu()
            turn.value = value
            answers.append((turn, {"content": episode.actions[choice], "actions": episode.actions}))
        return answers


def taken_logprobs(pack: Sequence[Turn], logprobs: list[Tensor]) -> Tensor:
    """From all that the policy could have done in these turns, what was done: (decisions,)."""
    return torch.cat([own[turn.taken] for turn, own in zip(pack, logprobs, strict=True)])


def per_decision(pack: Sequence[Turn], numbers: list[float]) -> Tensor:
    """Give each decision its turn's number: (turns,) -> (decisions,)."""
    decisions = torch.tensor([len(turn.logprobs) for turn in pack])
    return torch.tensor(numbers, dtype=torch.float32).repeat_interleave(decisions)


# ------------------------------------------- Collecting -------------------------------------------


@torch.no_grad()
def collect(agent: ActorCritic, pool: Pool, num_steps: int) -> list[list[Turn]]:
    """Play `num_steps` turns in each environment. A trajectory may span several episodes."""
    trajectories: list[list[Turn]] = [[] for _ in pool.episodes]
    bootstraps: dict[Turn, Turn] = {}  # an observation that nobody answers -> the turn before it
    tree = PrefixTree()  # a cache of what the model has read

    for step in range(num_steps):
        turns, replies = [], []
        for turn, reply in agent.act(pool.episodes, tree):
            turns.append(turn)
            replies.append(reply | {"logprob": turn.logprobs.sum().item()})
        episodes = pool.step(replies)

        for trajectory, turn, episode in zip(trajectories, turns, episodes, strict=True):
            turn.reply = episode.messages[-2]  # with its reward, before the next observation
            turn.reward = turn.reply["reward"]
            turn.done = episode.done
            if trajectory and not trajectory[-1].done:
                trajectory[-1].next_value = turn.value
            trajectory.append(turn)

            # Neither a time limit nor the rollout's end ends the task: the critic values the rest.
            cut_short = episode.truncated or step == num_steps - 1
            if cut_short and not episode.terminated:
                bootstraps[Turn(agent.observe(episode).context)] = turn

    for pack in agent.packs(list(bootstraps)):
        _, _, values = agent(pack, tree)
        for following, value in zip(pack, values.tolist(), strict=True):
            bootstraps[following].next_value = value
    return trajectories


def flatten(trajectories: list[list[Turn]]) -> list[Turn]:
    return [turn for trajectory in trajectories for turn in trajectory]


@torch.no_grad()
def shape_rewards(
    agent: ActorCritic, turns: list[Turn], reward_scale: float, kl_coef: float
) -> float | None:
    """Scale each reward, and charge it for KL to the starting policy. Returns the mean KL."""
    for turn in turns:
        turn.reward *= reward_scale
    if kl_coef == 0:
        return None

    kls = []
    with agent.starting_policy():
        for pack in agent.packs(turns):
            logprobs, _, _ = agent(pack)
            for turn, reference in zip(pack, logprobs, strict=True):
                kl = (turn.logprobs - reference[turn.taken].cpu()).sum().item()
                turn.reward -= kl_coef * kl
                kls.append(kl)
    return float(np.mean(ranks.join(kls)))


# ------------------------------------------- Advantages -------------------------------------------

MIN_ADVANTAGE_STD = 0.3  # of the returns' spread, or the critic's noise could grow to full size


def spread(numbers: NDArray[Any]) -> float:
    """The standard deviation, but never so small that rounding errors could pass for it."""
    return float(max(numbers.std(), 1e-5 * abs(numbers.mean())))


def gae(
    rewards: NDArray[Any],  # (turns,), as are the next three
    values: NDArray[Any],
    next_values: NDArray[Any],  # 0 after termination; the critic's estimate after truncation
    dones: NDArray[Any],  # the end of an episode cuts the trace, however it ended
    gamma: float,
    gae_lambda: float,
) -> NDArray[Any]:
    """Generalised advantage estimation: a discounted sum of the TD errors from each turn on.

    The turns may span several episodes, and the last may be unfinished, with a next value.
    """
    td_errors = rewards + gamma * next_values - values
    advantages = np.zeros(len(rewards))
    next_advantage = 0.0
    for t in reversed(range(len(rewards))):
        trace = 0.0 if dones[t] else gamma * gae_lambda * next_advantage
        advantages[t] = td_errors[t] + trace
        next_advantage = advantages[t]
    return advantages


def estimate_advantages(trajectory: list[Turn], gamma: float, gae_lambda: float) -> None:
    """Give each turn of one trajectory its advantage, and the critic its target."""
    advantages = gae(
        rewards=np.array([turn.reward for turn in trajectory]),
        values=np.array([turn.value for turn in trajectory]),
        next_values=np.array([turn.next_value for turn in trajectory]),
        dones=np.array([turn.done for turn in trajectory]),
        gamma=gamma,
        gae_lambda=gae_lambda,
    )
    for turn, advantage in zip(trajectory, advantages.tolist(), strict=True):
        turn.advantage = advantage
        turn.target = turn.value + advantage
        turn.reply |= {"value": turn.value, "advantage": advantage}  # for the episode log


def assign_advantages(trajectories: list[list[Turn]], args: Args, return_std: float = 0.0) -> None:
    """Estimate the advantages and normalise them. The update takes them as they are left here."""
    for trajectory in trajectories:
        estimate_advantages(trajectory, args.gamma, args.gae_lambda)

    turns = flatten(trajectories)
    advantages = np.array(ranks.join(turn.advantage for turn in turns))
    mean = advantages.mean() if len(advantages) > 1 else 0.0  # one turn is not its own baseline
    std = max(spread(advantages), MIN_ADVANTAGE_STD * return_std) or 1.0
    for turn in turns:
        turn.advantage = float((turn.advantage - mean) / std)


# -------------------------------------------- The loss --------------------------------------------

ENOUGH_ENTROPY = 2.3  # nats a turn, as of ten equal choices; free text is paid for no more


def exploration_bonus(logprobs: Tensor, entropies: Tensor, scoring: bool) -> Tensor:
    """What one turn earns for keeping its options open."""
    if scoring:
        # -KL(uniform, policy) plus a constant. Its pull holds however unlikely an action is.
        return logprobs.mean()
    return entropies.sum().clamp(max=ENOUGH_ENTROPY)


def ppo_loss(
    logprobs: Tensor,  # (decisions,) under the policy now
    old_logprobs: Tensor,  # (decisions,) under the policy that played
    advantages: Tensor,  # (decisions,)
    bonus: Tensor,  # (turns,)
    clip_coef: float,
    ent_coef: float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy's loss, summed over decisions and turns, and the terms to log as losses/NAME."""
    # Follow the advantage, but gain nothing by moving far from the policy that played.
    log_ratio = logprobs - old_logprobs
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    policy_loss = torch.max(-advantages * ratio, -advantages * clipped_ratio)
    loss = policy_loss.sum() - ent_coef * bonus.sum()

    return loss, {
        "policy_loss": policy_loss,
        "approx_kl": log_ratio.expm1() - log_ratio,  # http://joschu.net/blog/kl-approx.html
        "clipfrac": ratio != clipped_ratio,
        "log_ratio": log_ratio.abs(),
    }


# ------------------------------------------- The update -------------------------------------------


def backward(agent: ActorCritic, minibatch: list[Turn], ent_coef: float) -> dict[str, float]:
    """Accumulate one minibatch's gradient, pack by pack, and return its statistics."""
    stats = []
    for pack in agent.packs(minibatch):
        logprobs, entropies, _ = agent(pack)
        bonuses = []
        for own, entropy in zip(logprobs, entropies, strict=True):
            bonuses.append(exploration_bonus(own, entropy, agent.scoring))
        loss, terms = ppo_loss(
            logprobs=taken_logprobs(pack, logprobs),
            old_logprobs=torch.cat([turn.logprobs for turn in pack]).to(agent.device),
            advantages=per_decision(pack, [turn.advantage for turn in pack]).to(agent.device),
            bonus=torch.stack(bonuses),
            clip_coef=agent.args.clip_coef,
            ent_coef=ent_coef,
        )
        # Dividing by turns gives a token the same weight in any reply, pack and process.
        loss = loss / (len(minibatch) * ranks.size)
        if loss.requires_grad:  # it does not while the critic warms up
            loss.backward()
        terms["entropy"] = torch.stack([entropy.sum() for entropy in entropies])
        stats.append({name: term.tolist() for name, term in terms.items()})
    return ranks.average(stats)  # each term's mean, over all packs


def make_optimizer(agent: ActorCritic) -> Optimizer:
    """Adam, with the adapter in the first group and the critic in the second."""
    groups: list[dict[str, Any]] = [
        {"params": agent.adapter.values()},
        {"params": agent.critic.parameters()},
    ]
    return Adam(groups, lr=agent.args.critic_learning_rate, eps=1e-5, fused=True)


def optimizer_step(agent: ActorCritic, optimizer: Optimizer) -> float:
    """Clip the gradient, and step if it is finite. Returns its norm."""
    weights = [weight for weight in agent.parameters() if weight.requires_grad]
    add_gradients_of_all_processes(weights)
    grad_norm = nn.utils.clip_grad_norm_(weights, agent.args.max_grad_norm).item()
    if math.isfinite(grad_norm):
        optimizer.step()
    return grad_norm


def minibatches(agent: ActorCritic, trajectories: list[list[Turn]]) -> Iterator[list[Turn]]:
    """Shuffle whole trajectories, so that turns which share tokens stay together, and cut."""
    count = agent.args.num_minibatches
    for _ in range(agent.args.update_epochs):
        order = torch.randperm(len(trajectories), generator=agent.rng, device=agent.device)
        turns = flatten([trajectories[index] for index in order.tolist()])
        for number in range(count):
            start = len(turns) * number // count
            end = len(turns) * (number + 1) // count
            yield turns[start:end]


def update(
    agent: ActorCritic, optimizer: Optimizer, trajectories: list[list[Turn]], ent_coef: float
) -> dict[str, float]:
    """Take one step on each minibatch, then fit the critic. Returns the metrics."""
    args = agent.args
    turns = flatten(trajectories)
    if len(turns) < args.num_minibatches:
        raise UsageError(f"Nothing to train on: {len(turns)} turns cannot fill the minibatches.")

    history: list[dict[str, float]] = []
    grad_norms: list[float] = []
    for minibatch in minibatches(agent, trajectories):
        optimizer.zero_grad()
        stats = backward(agent, minibatch, ent_coef)
        history.append(stats)
        if grad_norms and args.target_kl is not None and stats["approx_kl"] > args.target_kl:
            break
        grad_norms.append(optimizer_step(agent, optimizer))

    metrics = loss_metrics(history, grad_norms)
    metrics["losses/explained_variance"] = explained_variance(turns)
    metrics["losses/value_loss"] = fit_critic(agent, optimizer, turns)
    return metrics


# --------------------------------------- Fitting the critic ---------------------------------------

CRITIC_STEPS = 8  # each on all of the iteration's turns; they cost next to nothing


def fit_critic(agent: ActorCritic, optimizer: Optimizer, turns: list[Turn]) -> float:
    """Teach the critic these turns' returns. Returns its first loss, in units of their spread."""
    all_returns = np.array(ranks.join(turn.target for turn in turns))
    has_seen_a_reward = all_returns.any() or agent.critic.returns_seen
    if not agent.args.vf_coef or not has_seen_a_reward:
        return 0.0

    # The update has moved the hidden states, by more than they differ. So read them anew.
    states = context_states(agent, turns)  # (turns, width)
    calibrate(agent.critic, torch.cat(ranks.join([states.cpu()])), all_returns)
    returns = states.new_tensor([turn.target for turn in turns])

    losses = []
    for _ in range(CRITIC_STEPS):
        errors = (agent.values(turns, states) - returns) / agent.critic.return_std
        value_loss = 0.5 * errors.square().sum() / len(all_returns)
        optimizer.zero_grad()
        (agent.args.vf_coef * value_loss).backward()
        optimizer_step(agent, optimizer)
        losses.append(value_loss.item())
    return sum(ranks.join([losses[0]]))


def calibrate(critic: Critic, states: Tensor, returns: NDArray[Any]) -> None:
    """Standardise the critic's input by these states, and its output by all returns so far."""
    variance = states.var(0, correction=0)  # (width,)
    critic.state_mean.copy_(states.mean(0))
    # A feature that hardly varies here must not be blown up when it does.
    critic.state_std.copy_((variance + 0.1 * variance.mean() + 1e-8).sqrt())

    # The mean and variance of a mixture: the earlier returns, and these.
    critic.returns_seen += len(returns)
    share = len(returns) / critic.returns_seen.item()
    shift = returns.mean() - critic.return_mean.item()
    within = (1 - share) * critic.return_std.item() ** 2 + share * spread(returns) ** 2
    between = (1 - share) * share * shift**2
    critic.return_mean += share * shift
    critic.return_std.fill_(math.sqrt(within + between))


def explained_variance(turns: list[Turn]) -> float:
    """The share of the returns' variance that the critic predicted."""
    returns = np.array(ranks.join(turn.target for turn in turns))
    values = np.array(ranks.join(turn.value for turn in turns))
    return float(1 - np.var(returns - values) / np.var(returns)) if np.var(returns) else 0.0


# -------------------------------------------- The loop --------------------------------------------


@dataclass
class Progress:
    """What a run must remember, besides its weights and episodes."""

    kl_coef: float
    initial_eval: dict[str, float] | None
    iteration: int = 0
    global_step: int = 0
    best_step: int | None = None  # of the highest return in validation
    best_return: float = -math.inf


def schedule(agent: ActorCritic, optimizer: Optimizer, progress: Progress) -> float:
    """Set this iteration's seed and learning rate. Returns the weight of its exploration bonus."""
    args = agent.args
    seed = (args.seed * 1_000_003 + progress.iteration + 1) * ranks.size + ranks.rank
    agent.rng.manual_seed(seed % 2**63)  # which leaves no random state to save

    warming_up = progress.iteration < (args.critic_warmup or 0)
    for weight in agent.adapter.values():
        weight.requires_grad_(not warming_up)

    # The learning rate falls over the run's second half. The bonus falls sooner, so that the policy
    # still has time to become sure.
    remaining = 1 - progress.global_step / args.total_timesteps if args.anneal else 1.0
    optimizer.param_groups[0]["lr"] = (args.learning_rate or 0.0) * min(1.0, 2 * remaining)
    return (args.ent_coef or 0.0) * remaining**2


def iterate(
    agent: "Agent", optimizer: Optimizer, pool: Pool, progress: Progress
) -> tuple[dict[str, Any], list[Episode]]:
    """One iteration of PPO. Returns its metrics, and the episodes that ended."""
    args = agent.args
    stopwatch = Stopwatch(agent)
    ent_coef = schedule(agent, optimizer, progress)

    trajectories = collect(agent, pool, args.num_steps)
    turns = flatten(trajectories)
    kl = shape_rewards(agent, turns, args.reward_scale, progress.kl_coef)
    return_std = agent.critic.return_std.item() if agent.critic.returns_seen else 0.0
    assign_advantages(trajectories, args, return_std)
    losses = update(agent, optimizer, trajectories, ent_coef)

    progress.iteration += 1
    progress.global_step += sum(ranks.join([len(turns)]))
    finished, played = pool.metrics([turn.reply for turn in turns])
    metrics = {
        "global_step": progress.global_step,
        **played,
        **context_metrics(agent, turns),
        **stopwatch.metrics(turns),
        "charts/learning_rate": optimizer.param_groups[0]["lr"],
        "charts/ent_coef": ent_coef,
        **losses,
    }
    if kl is not None:
        metrics["losses/reference_kl"] = kl
        metrics["charts/kl_coef"] = progress.kl_coef
        if args.adaptive_kl:
            error = kl / args.adaptive_kl - 1
            progress.kl_coef *= 1 + min(max(error, -0.2), 0.2)
    if args.eval_every and progress.iteration % args.eval_every == 0:
        metrics |= validate(agent, pool, progress)
    return metrics, finished


def train(args: Args, pool: Pool, run: RunFolder) -> dict[str, Any]:
    """Evaluate, iterate until the turns are spent, and evaluate again."""
    total = plan(args)  # turns in the whole run
    agent, optimizer, state = build(args, run)  # `state` is empty unless the run is resumed
    if state:
        progress = Progress(**state["progress"])
        pool.load_state_dict(state["pool"])
        compat.say_what_changed(state)
    else:
        initial_eval = evaluate(agent, pool, "Before training" if total else "Evaluation")
        progress = Progress(args.kl_coef, initial_eval)

    def save_run() -> None:
        save(run, agent, optimizer, progress=vars(progress), pool=pool.state_dict())

    save_run()
    with closing(Dashboard(run, progress.global_step, total, vars(args))) as dashboard:
        while progress.global_step < total:
            try:
                metrics, finished = iterate(agent, optimizer, pool, progress)
            except EnvironmentFailure:  # raised while playing, so the weights are whole
                if ranks.size == 1:  # other processes would not come to the save
                    save_run()
                raise
            dashboard.log(metrics, [episode.record() for episode in finished])

            due = progress.iteration % args.save_every == 0 or progress.global_step >= total
            if due or progress.best_step == progress.global_step or run.stopping:
                save_run()
    return run.finish(summarize(agent, pool, run, progress))


def resolve(args: Args, pool: Pool) -> Args:
    """Choose every setting that was left to the environment, the model or the adapter."""
    args = replace(args, **settings.normalize(vars(args), torch.cuda.is_available()))
    if args.action_mode == "auto":
        listed = len(pool.episodes[0].actions)
        args.action_mode = "score" if listed else "generate"
        print(
            f"{args.env_id} lists {listed or 'no'} actions, so the policy will "
            f"{args.action_mode} its replies."
        )
    if args.ent_coef is None:
        args.ent_coef = 0.3 if args.action_mode == "score" else 0.0
    if args.learning_rate is None:
        args.learning_rate = 5e-4 if load_config(args).is_encoder_decoder else 1e-4
    if args.critic_warmup is None:
        args.critic_warmup = 0
        if args.init_adapter and not Path(args.init_adapter, "critic.safetensors").exists():
            args.critic_warmup = 3  # a new critic's advantages are noise, which would undo it
            print("The adapter has no critic, so 3 iterations of warm-up train only a critic.")
    if args.history_turns is None:
        args.history_turns = pool.preference("history_turns", -1)
    args.chat_template = args.chat_template or pool.preference("chat_template", None)
    args.max_new_tokens = args.max_new_tokens or pool.preference("max_new_tokens", 64)
    return args


# ==================================================================================================
# APPENDIX. The algorithm ends here, and nothing below is needed to change it.
# ==================================================================================================

# --------------------------------- Appendix: what the model reads ---------------------------------

DROP_BLOCK = 4  # turns dropped at a time, so that consecutive contexts still share their start


class Prompter(Layout):
    """Chooses what the model reads and may say. `Layout` puts that through the chat template."""

    def __init__(self, args: Args, config: Any) -> None:
        source: str | Path = args.model
        if args.adapter_dir and (args.adapter_dir / "tokenizer_config.json").exists():
            source = args.adapter_dir  # its tokenizer holds the prompt layout
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        super().__init__(tokenizer, args, config.is_encoder_decoder)
        text_config = config.get_text_config(decoder=True)
        self.positions = getattr(text_config, "max_position_embeddings", None) or math.inf

    def context(self, messages: list[Message], tools: Sequence[Tool], first_turn: int) -> Tokens:
        """The instructions, the task, and the conversation from `first_turn` on."""
        system = [message for message in messages if message["role"] == "system"]
        dialogue = messages[len(system) :]
        # The task is the first observation, and the first after any logged examples.
        examples = len(list(takewhile(lambda reply: "weight" in reply, dialogue[1::2])))
        task = []
        for number in sorted({0, examples}):
            if number < first_turn and self.args.history_turns != 0:
                task.append(dialogue[2 * number])
        return self.encode(self.render(system + task + dialogue[2 * first_turn :], tools))

    def candidates(self, actions: list[str]) -> tuple[Tokens, ...]:
        encoded = [self.encode(self.quote(action)) for action in actions]
        # An action that begins another would always outscore it, so then all must end explicitly.
        neighbours = pairwise(sorted(encoded))
        nested = any(longer[: len(shorter)] == shorter for shorter, longer in neighbours)
        return tuple((*ids, self.end_of_turn) if nested or not ids else ids for ids in encoded)

    def turn(self, messages: list[Message], actions: list[str], tools: Sequence[Tool] = ()) -> Turn:
        """The turn that answers the last message, with as much history as is allowed and fits."""
        candidates = self.candidates(actions)
        reply_room = max(map(len, candidates), default=self.args.max_new_tokens or 0)
        limit = min(self.args.max_context_tokens, self.positions - reply_room)
        now = sum(message["role"] == "assistant" for message in messages)
        window = self.args.history_turns
        first = 0 if window is None or window < 0 else max(0, now - window)

        def fits(start: int) -> bool:
            return len(self.context(messages, tools, start)) <= limit

        context = self.context(messages, tools, first)
        overflowed = len(context) > limit
        if overflowed:
            next_block = first - first % DROP_BLOCK + DROP_BLOCK
            starts = [*range(next_block, now, DROP_BLOCK), now]
            earliest = bisect.bisect(starts, False, hi=len(starts) - 1, key=fits)
            context = self.context(messages, tools, starts[earliest])
        if len(context) > limit:
            raise UsageError(
                f"One turn needs {len(context)} tokens with no history and {limit} fit. Set "
                "--max-observation-tokens or raise --max-context-tokens; the model's own positions "
                "must also hold --max-new-tokens."
            )
        observation = messages[-1]["content"]
        shortened = self.shorten(observation) != observation
        return Turn(context, candidates, overflowed, shortened)


# ------------------------------ Appendix: loading a quantised model -------------------------------


def load_config(args: Args) -> Any:
    with loading(args.model):
        return transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=False)


def load_base_model(args: Args, config: Any, device: torch.device) -> Any:
    dtype = torch.bfloat16 if args.dtype == "bfloat16" else torch.float32
    # Most CPUs are many times slower in bfloat16, and float16 would need loss scaling.
    on_card = device.type == "cuda"
    if args.dtype == "auto" and on_card and torch.cuda.is_bf16_supported(including_emulation=False):
        dtype = torch.bfloat16

    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}}
    if args.quantization == "nf4":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    elif args.quantization == "int8":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=True,
            llm_int8_threshold=0.0,  # outlier columns would depend on the batch
        )
    kind: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    return kind.from_pretrained(args.model, trust_remote_code=False, **options)


def load_model(args: Args, config: Any, device: torch.device) -> Any:
    """The frozen, quantised model with a trainable adapter."""
    base = load_base_model(args, config, device)
    if args.adapter_dir:
        with opening(args.adapter_dir):
            model: Any = peft.PeftModel.from_pretrained(base, args.adapter_dir, is_trainable=True)
    else:
        lora = peft.LoraConfig(
            r=args.lora_rank,
            lora_alpha=2 * args.lora_rank,
            target_modules="all-linear",
            task_type="SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM",
        )
        if any("Mixer" in type(module).__name__ for module in base.modules()):
            lora.exclude_modules = ["out_proj", "dt_proj"]  # Mamba reads these past any adapter
        model = peft.get_peft_model(base, lora)

    model.eval()  # for good: with dropout, the policy that is trained is not the one that played
    for module in model.modules():
        if type(module).__module__.startswith("bitsandbytes"):
            module.train()  # in eval mode their CPU shortcuts are inexact or skip autograd
        has_lora = "default" in getattr(module, "lora_A", ())
        if has_lora and not (module.lora_variant or module.lora_bias["default"]):
            module.forward = partial(lora_forward, module)
        if type(module).__name__ == "NewGELUActivation":
            module.forward = nn.GELU(approximate="tanh").forward  # one kernel instead of eight
        is_layer = isinstance(module, transformers.GradientCheckpointingLayer)
        if is_layer and args.activation_checkpointing:
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    return model


def lora_forward(layer: Any, inputs: Tensor) -> Any:
    """peft's LoRA layer in fewer kernels, and without its float32 copy of the inputs."""
    if layer.merged or layer.disable_adapters or layer.active_adapters != ["default"]:
        return type(layer).forward(layer, inputs)
    outputs = layer.base_layer(inputs)
    down = layer.lora_A["default"].weight.to(outputs.dtype)  # (rank, inputs)
    up = layer.lora_B["default"].weight.to(outputs.dtype)  # (outputs, rank)
    narrow = inputs.flatten(0, -2).to(outputs.dtype) @ down.T
    adapted = outputs.flatten(0, -2).addmm(narrow, up.T, alpha=layer.scaling["default"])
    return adapted.view_as(outputs)


# ------------------------------- Appendix: each token computed once -------------------------------

LOGITS_PER_CHUNK = 2**24
CACHE_FACTOR = 8  # a cache may hold this many times --micro-batch-tokens: it has no activations


class PrefixTree:
    """Sequences stored by prefix, and the model's output at each node.

    Kept through a rollout, it lets a turn build on earlier turns' work. An update makes it stale.
    """

    def __init__(self, keep: bool = True) -> None:
        self.keep = keep  # keys and values; a tree that is used once needs none
        self.scores: dict[Any, tuple[Tensor, float]] = {}  # each scored turn's policy and value
        self.nodes: dict[tuple[int, int], int] = {}  # (parent, token) -> node; parents come first
        self.hidden: list[Tensor] = []  # (nodes, width) from each pass
        self.layers: list[Tensor] = []  # each layer's keys, then its values: (heads, room, width)

    def trim(self, budget: int) -> None:
        if len(self.nodes) > CACHE_FACTOR * budget:
            self.nodes, self.hidden, self.layers = {}, [], []

    def add(self, sequence: Tokens) -> list[int]:
        """The sequence's path of nodes."""
        path, node = [], -1
        for token in sequence:
            node = self.nodes.setdefault((node, token), len(self.nodes))
            path.append(node)
        return path

    def store(self, start: int, parts: list[Tensor]) -> None:
        """Keep the keys and values of the nodes from `start` on."""
        size = len(self.nodes)
        if not self.layers:
            self.layers = [part[:, :0] for part in parts]
        for number, part in enumerate(parts):
            room = self.layers[number].shape[1]
            if room < size:  # spare room saves copying all of them every time
                padding = (0, 0, 0, size * 3 // 2 - room)
                self.layers[number] = nn.functional.pad(self.layers[number], padding)
            self.layers[number][:, start:size] = part

    def cache(self, rows: Tensor) -> Any:
        """A key-value cache whose rows hold the given nodes: (rows, nodes)."""
        cache = transformers.DynamicCache()
        for number in range(len(self.layers) // 2):
            keys = self.layers[2 * number][:, rows].transpose(0, 1)  # (rows, heads, nodes, width)
            values = self.layers[2 * number + 1][:, rows].transpose(0, 1)
            cache.update(keys, values, number)
        return cache


class LanguageModel(nn.Module):
    """Runs any architecture on many sequences, each distinct token once. It knows nothing of RL."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.device = torch.empty(0, device=args.device).device  # "cuda" gets its number
        self.scoring = args.action_mode == "score"
        self.tokens_computed = 0
        config = load_config(args)
        with loading(args.model):
            self.prompter = Prompter(args, config)
            self.model = load_model(args, config, self.device)
        self.config = config.get_text_config(decoder=True)
        self.seq2seq = config.is_encoder_decoder
        accepted = signature(self.model.get_decoder().forward).parameters
        other_names = [name for name in ("cache", "cache_params") if name in accepted]
        self.cache_name = other_names[0] if other_names else "past_key_values"
        self.shares = not self.seq2seq and self.branches_are_isolated()

    def pad(self, rows: Sequence[Sequence[int]], side: str = "right") -> tuple[Tensor, Tensor]:
        """Padded ids, and a mask that comes from lengths, so that no token passes for padding."""
        tensors = [torch.tensor(row) for row in rows]
        ids = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)
        mask = (ids >= 0).long()
        return ids.clamp(min=0).to(self.device), mask.to(self.device)

    def trunk(
        self, ids: Tensor, cache: Any = None, use_cache: bool = False, **inputs: Any
    ) -> tuple[Tensor, Any]:
        """The last hidden states, (rows, tokens, width), and the cache."""
        self.tokens_computed += ids.numel()
        inputs[self.cache_name] = cache
        output = self.model.get_decoder()(input_ids=ids, use_cache=use_cache, **inputs)
        self.trunk_output = type(output)  # for `next_token_logprobs` to imitate
        return output.last_hidden_state, output.get(self.cache_name)

    def next_token_logprobs(self, hidden: Tensor) -> Tensor:
        """(n, width) -> (n, vocabulary), by running the model with its trunk bypassed.

        Calling the head by hand would skip some models' scaling of logits.
        """
        unused_ids = torch.zeros((1, 1), dtype=torch.long, device=self.device)
        inputs: dict[str, Any] = {"input_ids": unused_ids}
        if self.seq2seq:
            inputs = {"encoder_outputs": (hidden[None],), "decoder_input_ids": unused_ids}
        decoder = self.model.get_decoder()
        real_forward = decoder.forward
        decoder.forward = lambda *_, **__: self.trunk_output(last_hidden_state=hidden[None])
        try:
            logits: Tensor = self.model.get_base_model()(**inputs).logits[0]
        finally:
            decoder.forward = real_forward
        return logits.float().log_softmax(-1)

    def decoder_inputs(self, contexts: Sequence[Tokens]) -> dict[str, Any]:
        """For an encoder-decoder, each row's encoded context. Equal contexts are encoded once."""
        if not self.seq2seq:
            return {}
        numbers: dict[Tokens, int] = {}
        rows = [numbers.setdefault(context, len(numbers)) for context in contexts]
        ids, mask = self.pad(list(numbers))
        self.tokens_computed += ids.numel()
        encoded = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
        return {"encoder_hidden_states": encoded[rows], "encoder_attention_mask": mask[rows]}

    def decoder_start(self, context: Tokens) -> Tokens:
        """What the decoder reads before the reply."""
        if not self.seq2seq:
            return context
        start = getattr(self.model.config, "decoder_start_token_id", None)
        return (self.config.bos_token_id if start is None else start,)

    def tree_inputs(self, tree: PrefixTree, nodes: list[int], first: int = 0) -> dict[str, Any]:
        """`nodes[first:]` as one row. A token's position is its depth; it sees its ancestors."""
        edges = list(tree.nodes)  # node -> (parent, token)
        column = {node: index for index, node in enumerate(nodes)}
        ancestors = np.eye(len(nodes), dtype=bool)  # (query, key)
        for index, node in enumerate(nodes):
            parent = edges[node][0]
            ancestors[index] |= ancestors[column.get(parent, index)]
        depth = torch.tensor(ancestors.sum(1) - 1, device=self.device)
        ids = torch.tensor([[edges[node][1] for node in nodes[first:]]], device=self.device)
        inputs = {"ids": ids, "position_ids": depth[None, first:]}
        if ancestors[-1].all():  # a single chain needs no mask, which frees the fastest kernels
            return inputs
        visible = torch.tensor(ancestors[first:], device=self.device)
        return inputs | {"attention_mask": self.attention_mask(visible, depth)}

    def attention_mask(self, visible: Tensor, depth: Tensor) -> Tensor | dict[str, Tensor]:
        """A (query, key) table as the mask of each kind of layer. The queries are the last keys."""
        tables = {"full_attention": visible}
        window = getattr(self.config, "sliding_window", None)
        if window:
            distance = depth[-len(visible) :, None] - depth
            tables["sliding_attention"] = visible & (distance < window)
        usual_kind = "sliding_attention" if window else "full_attention"
        kinds = getattr(self.config, "layer_types", None) or [usual_kind]

        dtype = self.model.get_input_embeddings().weight.dtype
        masks = {}
        for kind in set(kinds):  # additive, since eager attention misreads a boolean mask
            mask = torch.where(tables[kind], 0.0, torch.finfo(dtype).min)
            masks[kind] = mask.to(dtype)[None, None]
        return masks if len(masks) > 1 else masks[kinds[0]]

    def grow(self, tree: PrefixTree, sequences: list[Tokens]) -> list[list[int]]:
        """Add sequences to the tree, run the model on the new nodes, and return each one's path."""
        known = len(tree.nodes)
        paths = {sequence: tree.add(sequence) for sequence in dict.fromkeys(sequences)}
        nodes = sorted(set().union(*paths.values()))
        cached = bisect.bisect_left(nodes, known)  # how many of them have been computed
        if cached < len(nodes):
            cache = None
            if tree.keep:
                cache = tree.cache(torch.tensor([nodes[:cached]], dtype=torch.long))
            inputs = self.tree_inputs(tree, nodes, cached)
            hidden, cache = self.trunk(cache=cache, use_cache=tree.keep, **inputs)
            tree.hidden.append(hidden[0])
            if tree.keep:
                parts = []
                for layer in cache.layers:
                    parts += [layer.keys[0, :, cached:], layer.values[0, :, cached:]]
                tree.store(known, parts)
        return [paths[sequence] for sequence in sequences]

    @torch.no_grad()
    def branches_are_isolated(self) -> bool:
        """Whether a tree is safe here. All passes have one shape, so rounding cannot decide it."""
        if "local" in getattr(self.config, "attention_layers", ()):
            return False  # GPT-Neo's window counts nodes, not positions

        def second_branch(inputs: dict[str, Any]) -> Tensor:
            hidden, _ = self.trunk(**inputs)
            return hidden[0, -2:]

        tree = PrefixTree()
        nodes = sorted({*tree.add((1, 5, 5)), *tree.add((1, 9, 8))})
        try:
            inputs = self.tree_inputs(tree, nodes)
            ids, positions = inputs["ids"], inputs["position_ids"]
            plain = second_branch(inputs)
            with_other_sibling = second_branch(inputs | {"ids": ids + (ids == 5)})
            stretched = second_branch(inputs | {"position_ids": 3 * positions})
        except (KeyError, TypeError, ValueError, RuntimeError, IndexError):
            return False  # it takes no such mask or positions
        obeys_mask = torch.allclose(plain, with_other_sibling, atol=1e-5)
        obeys_positions = not torch.equal(plain, stretched)
        return obeys_mask and obeys_positions

    def hidden_states(
        self, pairs: list[tuple[Tokens, Tokens]], tree: PrefixTree
    ) -> tuple[Tensor, list[list[int]]]:
        """Run each (context, continuation). Returns (nodes, width), and each pair's path in it."""
        sources, sequences = [], []  # what the encoder reads, if there is one, and the decoder
        for context, continuation in pairs:
            sources.append(context if self.seq2seq else ())
            sequences.append(self.decoder_start(context) + continuation)
        if self.shares:
            tree.trim(self.args.micro_batch_tokens)
            paths = self.grow(tree, sequences)
            return torch.cat(tree.hidden), paths

        # Each sequence takes a padded row, unless it begins another and can be read off that one.
        keys = list(zip(sources, sequences, strict=True))
        width = max(map(len, sequences))
        row_sources: list[Tokens] = []
        rows: list[Tokens] = []
        path_of = {}
        for source, sequence in sorted(set(keys), reverse=True):
            if not rows or row_sources[-1] != source or rows[-1][: len(sequence)] != sequence:
                row_sources.append(source)
                rows.append(sequence)
            start = (len(rows) - 1) * width
            path_of[source, sequence] = list(range(start, start + len(sequence)))
        ids, _ = self.pad(rows)  # causal attention never reaches padding on the right
        hidden, _ = self.trunk(ids, **self.decoder_inputs(row_sources))
        return hidden.flatten(0, 1), [path_of[key] for key in keys]

    def token_logprobs(self, hidden: Tensor, nodes: list[int], targets: list[int]) -> Tensor:
        """(2, targets): each target's log-probability after its node, and the entropy there.

        The vocabulary is wide, so it is computed in chunks, and again in the backward pass.
        """

        def read_chunk(states: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
            logprobs = self.next_token_logprobs(states)  # (states, vocabulary)
            entropy = logprobs.new_zeros(len(states))
            if not self.scoring:
                entropy = -(logprobs.exp() * logprobs).sum(-1)
            return torch.stack([logprobs[rows, tokens], entropy[rows]])

        distinct, row = torch.tensor(nodes, device=self.device).unique(return_inverse=True)
        tokens = torch.tensor(targets, device=self.device)
        size = max(1, LOGITS_PER_CHUNK // self.config.vocab_size)
        run: Callable[..., Any] = read_chunk
        if len(distinct) > size:
            run = partial(checkpoint, read_chunk, use_reentrant=False)
        result = torch.zeros(2, len(targets), device=self.device)
        for number, states in enumerate(hidden[distinct].split(size)):
            inside = row // size == number
            result[:, inside] = run(states, row[inside] % size, tokens[inside])
        return result


# ------------------------------- Appendix: the agent, and decoding --------------------------------


class Agent(LanguageModel, ActorCritic):
    """`ActorCritic` on a language model. Subclass this one to change a method of either."""

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        self.width = self.model.get_output_embeddings().in_features
        self.critic = Critic(make_critic(self.width), self.width).to(self.device)
        if args.adapter_dir and (args.adapter_dir / "critic.safetensors").exists():
            load_critic(self.critic, args.adapter_dir)
        self.adapter = trainable_weights(self.model)
        self.reference = copy_weights(self.adapter)
        self.rng = torch.Generator(self.device)

    @contextmanager
    def starting_policy(self) -> Iterator[None]:
        """Swap in the reference weights. Disabling the adapter would also undo --init-adapter."""
        if not self.reference:
            raise UsageError("This run kept no starting policy. Start anew with --init-adapter.")
        current = {}
        for name, weight in self.adapter.items():
            current[name] = weight.data
            weight.data = self.reference[name]
        try:
            yield
        finally:
            for name, weight in self.adapter.items():
                weight.data = current[name]

    def observe(self, episode: Episode) -> Turn:
        actions = episode.actions if self.scoring else []
        return self.prompter.turn(episode.messages, actions, episode.tools)

    def read(
        self, pack: list[Turn], tree: PrefixTree | None = None
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Each context's last hidden state, (turns, width). Then, for each turn, its candidates'
        token log-probabilities, (candidates, tokens), and the entropies there, flattened."""
        pairs = [(turn.context, Tokens()) for turn in pack]
        actions = []
        for turn in pack:
            for action in turn.candidates:
                pairs.append((turn.context, action[:-1]))  # the last token predicts nothing
                actions.append(action)
        hidden, paths = self.hidden_states(pairs, tree or PrefixTree(keep=False))
        context_paths, action_paths = paths[: len(pack)], paths[len(pack) :]
        states = hidden[[path[-1] for path in context_paths]]
        if not actions:
            return states, [], []

        nodes: list[int] = []
        targets: list[int] = []
        for action, path in zip(actions, action_paths, strict=True):
            nodes += path[-len(action) :]
            targets += action
        logprobs, entropies = self.token_logprobs(hidden, nodes, targets)

        sizes = [sum(map(len, turn.candidates)) for turn in pack]
        tables = []
        for turn, own in zip(pack, logprobs.split(sizes), strict=True):
            rows = own.split(list(map(len, turn.candidates)))
            tables.append(pad_sequence(list(rows), batch_first=True))
        return states, tables, list(entropies.split(sizes))

    def packs(self, turns: list[Any]) -> Iterator[list[Any]]:
        """Group turns into passes of at most --micro-batch-tokens, with like turns together."""

        def likeness(turn: Turn) -> tuple[int, Tokens, tuple[Tokens, ...]]:
            return 0 if self.shares else len(turn.context), turn.context, turn.candidates

        pack: list[Turn] = []
        nodes, rows = 0, 0  # the pack's size as a tree, and as padded rows
        last_sequence = Tokens()
        for turn in sorted(turns, key=likeness):
            if pack and likeness(turn) == likeness(pack[-1]):
                pack.append(turn)  # a repeat is free
                continue
            branches = {action[:-1] for action in turn.candidates} or {()}
            alone = len(turn.context) + sum(map(len, branches))  # its nodes, if it shared nothing
            shared = sum(takewhile(bool, map(eq, last_sequence, turn.context)))
            last_sequence = turn.context + min(branches)
            nodes += alone - shared
            rows += len(branches)
            row_length = len(turn.context) + max(map(len, branches))
            size = nodes if self.shares else rows * row_length
            # A split would run a long episode's history again, so a pack may outgrow its turn.
            if pack and size > max(self.args.micro_batch_tokens, 1.25 * alone):
                yield pack
                pack, nodes, rows = [], alone, len(branches)
            pack.append(turn)
        if pack:
            yield pack

    def score(self, turns: list[Turn], tree: PrefixTree) -> list[tuple[Tensor, float]]:
        """Each turn's policy and value. The tree remembers them, so a repeat is free."""
        if not all(turn.candidates for turn in turns):
            raise UsageError(
                "The environment listed no actions to score. List some, or use --action-mode "
                "generate."
            )
        new = [turn for turn in turns if (turn.context, turn.candidates) not in tree.scores]
        for pack in self.packs(new):
            policies, _, values = self(pack, tree)
            for turn, policy, value in zip(pack, policies, values.tolist(), strict=True):
                tree.scores[turn.context, turn.candidates] = policy, value
        return [tree.scores[turn.context, turn.candidates] for turn in turns]

    def write(self, turns: list[Turn], tree: PrefixTree, greedy: bool) -> list[str]:
        """Generate each turn's reply, in waves that fit the cache. Returns their texts."""
        ordered = sorted(turns, key=lambda turn: turn.context)
        longest = max(len(turn.context) for turn in turns) + (self.args.max_new_tokens or 0)
        size = max(1, CACHE_FACTOR * self.args.micro_batch_tokens // longest)
        for start in range(0, len(turns), size):
            self.generate(ordered[start : start + size], tree, greedy)
        return [self.prompter.reply_text(turn.candidates[0]) for turn in turns]

    def sample(self, logprobs: Tensor, greedy: bool) -> Tensor:
        """(rows, vocabulary) -> (rows,). One draw a row, where multinomial makes one a token."""
        cumulative = logprobs.exp().cumsum(-1)
        total = cumulative[..., -1:]
        drawn = total * torch.rand(total.shape, generator=self.rng, device=self.device)
        return logprobs.argmax(-1) if greedy else (cumulative[..., :-1] <= drawn).sum(-1)

    def prefill(self, wave: list[Turn], tree: PrefixTree) -> tuple[Any, int]:
        """Read all but each context's last token as a tree. Returns a cache, and its length."""
        if not self.shares or min(len(turn.context) for turn in wave) < 2:
            return None, 0
        tree.trim(self.args.micro_batch_tokens)
        paths = []
        for pack in self.packs(wave):
            paths += self.grow(tree, [turn.context[:-1] for turn in pack])
        nodes, _ = self.pad(paths, side="left")
        return tree.cache(nodes), nodes.shape[1]

    def generate(self, wave: list[Turn], tree: PrefixTree, greedy: bool) -> None:
        """Sample each reply from the plain softmax, in padded rows with a key-value cache."""
        ids, mask = self.pad([self.decoder_start(turn.context) for turn in wave], side="left")
        encoded = self.decoder_inputs([turn.context for turn in wave])
        cache, cached = self.prefill(wave, tree)
        sampled = defaultdict(list)  # floats, since a tensor for each token would fragment the heap

        for step in range(self.args.max_new_tokens or 0):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, cached:]
            seen = mask[:, cached:] if "mamba" in self.config.model_type else mask  # it has no past
            inputs = encoded or {"attention_mask": seen, "position_ids": positions}
            hidden, cache = self.trunk(ids[:, cached:], cache, use_cache=True, **inputs)
            states = hidden[:, -1]  # (rows, width)
            if step == 0:
                for turn, value in zip(wave, self.values(wave, states).tolist(), strict=True):
                    turn.value = value
                    turn.candidates = ((),)

            logprobs = self.next_token_logprobs(states)
            tokens = self.sample(logprobs, greedy)[:, None]  # (rows, 1)
            chosen = logprobs.gather(1, tokens)[:, 0].tolist()
            going = []
            for row, token in enumerate(tokens[:, 0].tolist()):
                turn = wave[row]
                turn.candidates = ((*turn.candidates[0], token),)
                sampled[turn].append(chosen[row])
                if not self.prompter.has_ended(turn.candidates[0]):
                    going.append(row)
            if not going:
                break

            # Go on with the rows that have not ended.
            if cache is not None:
                cached = ids.shape[1]
                if len(going) < len(wave):
                    cache.reorder_cache(torch.tensor(going, device=self.device))
            wave = [wave[row] for row in going]
            ids = torch.cat([ids, tokens], 1)[going]
            mask = nn.functional.pad(mask, (0, 1), value=1)[going]
            encoded = {name: tensor[going] for name, tensor in encoded.items()}

        for turn, own in sampled.items():
            turn.logprobs = torch.tensor(own)


def policy_of(agent: ActorCritic) -> Callable[[list[Episode]], list[Message]]:
    """The agent as a function that a pool can play, with the same draws every time."""
    tree = PrefixTree()
    agent.rng.manual_seed(agent.args.seed * ranks.size + ranks.rank)

    def policy(episodes: list[Episode]) -> list[Message]:
        return [reply for _, reply in agent.act(episodes, tree, agent.args.eval_greedy)]

    return policy


def evaluate(agent: ActorCritic, pool: Pool | None, label: str) -> dict[str, float] | None:
    if pool is None or not agent.args.eval_episodes:
        return None
    return pool.evaluate(policy_of(agent), agent.args.eval_episodes, label)


# ------------------------------------- Appendix: checkpoints --------------------------------------


def trainable_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def copy_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in weights.items()}


def load_critic(critic: nn.Module, adapter_dir: Path) -> None:
    file = adapter_dir / "critic.safetensors"
    with opening(adapter_dir):
        weights = load_file(file)
    try:
        critic.load_state_dict(dict(critic.named_buffers()) | weights)  # 0.1 saved no buffers
    except RuntimeError as error:
        raise UsageError(
            f"{file} is another critic than this script builds. Use the script that trained it, or "
            "give --init-adapter a copy of the adapter without that file."
        ) from error


def build(args: Args, run: RunFolder) -> tuple[Agent, Optimizer, dict[str, Any]]:
    """The agent and its optimiser, new or from the checkpoint, and the rest of that checkpoint."""
    state = {}
    if args.resume:
        state = run.read_checkpoint(partial(torch.load, map_location="cpu", weights_only=True))
    print(
        f"Loading {args.model} (quantization {args.quantization}) on {args.device}. "
        f"The run's folder is {run.path}"
    )
    torch.manual_seed(args.seed)
    agent = Agent(args)
    if not isinstance(agent.critic, Critic):  # a subclass has put plain layers there
        agent.critic = Critic(agent.critic, agent.width).to(agent.device)
    if not agent.shares and not agent.seq2seq:
        print(
            "This architecture cannot keep the branches of a prefix tree apart, so sequences run "
            "as unshared rows."
        )
    optimizer = make_optimizer(agent)
    if state:
        agent.model.load_state_dict(state.pop("adapter"), strict=False)
        agent.critic.load_state_dict(dict(agent.critic.named_buffers()) | state["critic"])
        reference = state.pop("reference")
        agent.reference = {name: weight.to(agent.device) for name, weight in reference.items()}
        optimizer.load_state_dict(state.pop("optimizer"))
        run.rewind_logs(state["log_sizes"])
    return agent, optimizer, state


def save(run: RunFolder, agent: Agent, optimizer: Optimizer, **state: Any) -> None:
    """Write the checkpoint, and beside it a plain PEFT adapter."""
    state["adapter"] = agent.adapter
    state["critic"] = agent.critic.state_dict()
    state["reference"] = agent.reference
    state["optimizer"] = optimizer.state_dict()
    *_, output_bias = agent.critic.parameters()

    def write(stage: Path) -> None:
        torch.save(state, stage / "checkpoint.pt")
        agent.model.save_pretrained(stage / "adapter", save_embedding_layers=False)
        agent.prompter.tokenizer.save_pretrained(stage / "adapter")  # with the prompt layout
        if agent.critic.returns_seen or output_bias.any():  # both are 0 before any reward
            save_file(copy_weights(state["critic"]), stage / "adapter/critic.safetensors")

    run.save(vars(agent.args), state, write, settings.saved_with_adapter(agent.args))


# --------------------------------------- Appendix: torchrun ---------------------------------------


def connect(args: Args) -> None:
    """Under torchrun, meet the other processes and take a card."""
    if not distributed.is_torchelastic_launched() or distributed.is_initialized():
        return
    on_cards = args.device != "cpu" and torch.cuda.is_available()
    if on_cards:
        torch.cuda.set_device(distributed.get_node_local_rank())
    distributed.init_process_group("cpu:gloo,cuda:nccl" if on_cards else "gloo")
    rank, size = distributed.get_rank(), distributed.get_world_size()
    ranks.connect(rank, size, distributed.all_gather_object)


def add_gradients_of_all_processes(weights: list[nn.Parameter]) -> None:
    if ranks.size == 1:
        return
    parts = []
    for weight in weights:
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        parts.append(gradient.flatten())
    parts.append(parts[0].new_tensor([weight.grad is not None for weight in weights]))
    total = torch.cat(parts)
    distributed.all_reduce(total)
    *gradients, used = total.split(list(map(len, parts)))
    for weight, gradient, is_used in zip(weights, gradients, used.tolist(), strict=True):
        weight.grad = gradient.view_as(weight) if is_used else None  # Adam would move it at 0


# --------------------------------------- Appendix: metrics ----------------------------------------


def loss_metrics(history: list[dict[str, float]], grad_norms: list[float]) -> dict[str, float]:
    """An update's metrics, from the statistics and the gradient norm of each minibatch."""
    metrics = {}
    for name in history[0]:
        if name == "log_ratio":  # before any step it should be 0
            metrics["losses/initial_log_ratio"] = history[0][name]
        else:
            metrics[f"losses/{name}"] = float(np.mean([stats[name] for stats in history]))
    applied = list(filter(math.isfinite, grad_norms))
    if applied:
        metrics["losses/grad_norm"] = float(np.mean(applied))
    metrics["losses/optimizer_steps"] = len(applied)
    metrics["losses/skipped_steps"] = len(grad_norms) - len(applied)
    return metrics


@torch.no_grad()
def context_states(agent: ActorCritic, turns: list[Turn]) -> Tensor:
    """Each context's last hidden state: (turns, width)."""
    states = {}
    for pack in agent.packs([Turn(turn.context) for turn in turns]):
        for turn, state in zip(pack, agent.read(pack)[0], strict=True):
            states[turn.context] = state
    return torch.stack([states[turn.context] for turn in turns]).float()


def context_metrics(agent: Agent, turns: list[Turn]) -> dict[str, float]:
    """How often a limit on length took effect."""
    limits = []
    for turn in turns:
        cut = not agent.scoring and not agent.prompter.has_ended(turn.candidates[0])
        limits.append((cut, turn.overflowed, turn.shortened))
    cut_rate, overflow_rate, shortened_rate = np.mean(ranks.join(limits), axis=0).tolist()
    return {
        "charts/cut_rate": cut_rate,
        "charts/overflow_rate": overflow_rate,
        "charts/observation_cut_rate": shortened_rate,
    }


class Stopwatch:
    """Measures what an iteration costs, in seconds and in tokens."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.started = time.perf_counter()
        self.tokens_before = agent.tokens_computed

    def metrics(self, turns: list[Turn]) -> dict[str, float]:
        tokens = self.agent.tokens_computed - self.tokens_before
        all_turns = sum(ranks.join([len(turns)]))
        return {
            "charts/tokens_per_turn": tokens / len(turns),
            "charts/SPS": all_turns / (time.perf_counter() - self.started),
        }


def validate(agent: Agent, pool: Pool, progress: Progress) -> dict[str, float]:
    """Play the validation episodes, and note whether this policy is the best so far."""
    metrics = pool.validate(policy_of(agent), agent.args.eval_episodes)
    if metrics["validation/mean_return"] >= progress.best_return:
        progress.best_step = progress.global_step
        progress.best_return = metrics["validation/mean_return"]
    return metrics


def summarize(agent: Agent, pool: Pool, run: RunFolder, progress: Progress) -> dict[str, Any]:
    """Evaluate the final policy, and the best in validation if there is one."""
    summary: dict[str, Any] = {
        "global_step": progress.global_step,
        "initial_eval": progress.initial_eval,
        "final_eval": progress.initial_eval,
    }
    if progress.iteration:
        summary["final_eval"] = evaluate(agent, pool, "After training")
    if progress.best_step:
        best = load_file(run.path / "best_adapter/adapter_model.safetensors")
        peft.set_peft_model_state_dict(agent.model, best)
        label = f"The best adapter, from turn {progress.best_step:,}"
        summary["best_step"] = progress.best_step
        summary["best_eval"] = evaluate(agent, pool, label)
    return summary


# -------------------------------------- Appendix: setting up --------------------------------------


def check(args: Args) -> None:
    """Refuse bad settings before the model loads."""
    settings.check(vars(args), torch.cuda.device_count())
    turns = args.num_envs * args.num_steps
    batch = f"--num-envs x --num-steps is {turns} turns an iteration in each process"
    if args.num_minibatches > turns:
        raise UsageError(
            f"{batch}, too few for {args.num_minibatches} minibatches. Lower --num-minibatches."
        )
    if 0 < args.total_timesteps < turns * ranks.size:
        raise UsageError(
            f"{batch}, more than the whole run. Lower one of them, or raise --total-timesteps."
        )
    if args.eval_every and not args.eval_episodes:
        raise UsageError("--eval-every plays --eval-episodes episodes each time. Set that above 0.")
    if args.adaptive_kl is not None and not (args.adaptive_kl and args.kl_coef):
        raise UsageError(
            "--adaptive-kl adapts a penalty towards a target. Set both it and --kl-coef above 0."
        )


def plan(args: Args) -> int:
    """Say what the batch is. Returns the turns of the whole run."""
    num_envs = args.num_envs * ranks.size
    batch_size = num_envs * args.num_steps
    iterations = args.total_timesteps // batch_size
    if iterations:
        print(
            f"{num_envs} environments x {args.num_steps} turns = {batch_size} turns an iteration, "
            f"learned from in {args.num_minibatches} minibatches for {args.update_epochs} "
            f"epoch(s); {iterations} iterations make {iterations * batch_size:,} turns."
        )
    return iterations * batch_size


def main(args: Args) -> dict[str, Any]:
    """Train as `args` say, and return what summary.json holds."""
    args = settings.inherit(args)
    connect(args)
    check(args)
    kwargs = parse_kwargs(args.env_kwargs)
    pool = Pool(args.env_id, kwargs, args.num_envs, args.seed, args.env_workers, args.env_timeout)
    with closing(pool):
        args = resolve(args, pool)
        settings.check_resume(vars(args))
        with RunFolder(args.run_dir, args.resume) as run:
            return train(args, pool, run)


def cli() -> None:
    def hide(bar: Any, args: Any, kwargs: Any) -> Any:
        return bar(*args, **kwargs | {"disable": True})

    transformers.logging.set_tqdm_hook(hide)
    with command():
        main(settings.parse(Args))
    if distributed.is_initialized():  # not after an error, when it could wait for ever
        distributed.destroy_process_group()


compat.keep_old_names(globals())  # for programs written against version 0.1

if __name__ == "__main__":
    cli()
