"""Offline PPO: improve a language-model agent from logged episodes, with a quantised LoRA policy.

    python ppo_offline.py
    python ppo_offline.py --data logs/ --model HuggingFaceTB/SmolLM2-135M-Instruct

It clones the logged turns while it fits a critic, then runs rounds of PPO on those same turns.

The papers
- PPO, the clipped objective: https://arxiv.org/abs/1707.06347
- Decoupled PPO, with a proximal and a behaviour policy: https://arxiv.org/abs/2110.00641
- V-trace, the advantage estimate: https://arxiv.org/abs/1802.01561
- The dual clip: https://arxiv.org/abs/1912.09729
- LoRA, https://arxiv.org/abs/2106.09685, on 4-bit weights: https://arxiv.org/abs/2305.14314

Where this departs from running online PPO on a fixed buffer, and why
- Two old policies, not one. Steps are clipped against the proximal policy, frozen at the start of
  each round. Each turn is weighted by proximal / behaviour probability, capped at 2, so that the
  turns stand for what the policy would now do. The clone stands in for unlogged probabilities.
- Traces are cut as in V-trace: no credit crosses an action that the policy would not have taken.
- A dual clip: a ratio counts as 3 at most, so that one unlikely action cannot outweigh the rest.
- Advantages are normalised, and the value loss is divided by the variance of its targets. That
  loss also trains the trunk, unless the critic was calibrated in an online run.
- A KL penalty holds the policy near the log, and the log sets its strength (see `settle`):
    the log         KL weight   and also
    short replies   0.03
    long replies    0.5         every turn has weight 1, since a product of many ratios degenerates
    an expert's     2           three cloning passes, since advantages are mostly the critic's error
  A log with equal returns, or in which no alternative was ever tried, is only cloned.
- The log decides when to stop and which round to keep: by its held-out episodes, and by how many
  turns still carry weight. An environment, if there is one, only reports.
- A context that is too long keeps the instructions and the task, and loses its oldest turns.

The map
    Args
    The algorithm: the policy and critic, logged turns, advantages, the losses, the update, the
        loop, and what the log decides
    The appendix: prompts, loading, the prefix tree, decoding, checkpoints, torchrun, setting up

The agent is that of ppo_multiturn.py, to the letter. `ranks.share` and `ranks.join` divide and
gather a list among torchrun's processes, and change nothing with one process.
docs/ppo_offline.md explains every flag and metric, and docs/variants.md how to change this file.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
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
from tqdm import tqdm

try:
    from envs import Dashboard, Episode, Message, Pool, RunFolder, command, compat, parse_kwargs
    from envs.chat.layout import Layout
    from envs.episodes import Record, Tool
    from envs.errors import UsageError, loading, opening, warn
    from envs.logs import Log, is_trained, read_log
    from envs.logs.recording import random_log
    from envs.logs.shapes import Shape
    from envs.logs.tokenized import Split, dry_run, split
    from envs.pool import ranks
    from envs.run import settings
    from envs.run.flags import Flags, Saved
except ImportError as error:
    error.add_note("If a folder of yours named envs hides cleanturn's, run this with: python -P")
    raise


@dataclass
class Args(Flags):
    """Train a language-model agent from logs: clone them, then improve on them with PPO."""

    # A `Saved` flag is stored with the adapter. --init-adapter restores it, unless it names code.

    # The data
    data: tuple[str, ...] = ()
    """log files or folders; with none, random play is recorded from --env-id or a default task"""
    messages_key: str | None = None
    """where a record keeps its messages, if not in a usual place; may be a dotted path"""
    reward_key: str | None = None
    """the same for its reward"""
    skip_turns: int = 0
    """leading agent turns of each episode that are examples: context, never trained"""
    min_return: float | None = None
    """use only the episodes that reach this return"""
    held_out: float = 0.1
    """share of tasks or episodes kept from training, to check it"""
    dry_run: bool = False
    """show what would be trained on, and load no weights"""
    env_id: Saved[str | None] = None
    """an environment in which to evaluate; it never trains or chooses anything"""
    env_kwargs: Saved[str] = "{}"
    """a JSON object of arguments for the environment"""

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
    """score the listed actions, or generate text; auto scores if every logged reply is listed"""
    length_normalize: Saved[bool] = False
    """score an action by its mean token log-probability, not the sum"""
    chat_template: str | None = None
    """a Jinja template in place of the model's; by default what the environment asks for"""
    chat_template_kwargs: Saved[str] = "{}"
    """a JSON object of options for the template, such as {"enable_thinking": false}"""
    history_turns: Saved[int | None] = None
    """earlier turns in the context, -1 for all; by default as the log or environment asks"""
    max_context_tokens: Saved[int] = 2048
    """a longer context loses its oldest turns"""
    max_observation_tokens: Saved[int | None] = None
    """a longer observation loses its middle"""
    max_new_tokens: Saved[int | None] = None
    """length cap of a reply; by default enough for the longest in the log"""
    stop: Saved[tuple[str, ...]] = ()
    """strings that end a generated reply"""

    # Training
    bc_epochs: int = -1
    """passes of cloning, which also fit the critic; -1 means 1, or 3 for an expert or no PPO"""
    ppo_rounds: int = 5
    """most passes of PPO; 0 is plain cloning"""
    minibatch_size: int | None = None
    """turns in an optimiser step; by default a 32nd of the log, from 8 to 512"""
    learning_rate: float | None = None
    """the adapter's rate at the start of each pass; by default 4e-4, encoder-decoders 1e-3"""
    bc_learning_rate: float | None = None
    """the same while cloning; by default --learning-rate, else 1e-4, encoder-decoders 1e-3"""
    critic_learning_rate: float = 1e-3
    """the value head's learning rate"""
    gamma: Saved[float] = 0.9
    """discount for each turn"""
    gae_lambda: float = 0.8
    """0 trusts the critic after one turn; 1 waits for the real rewards"""
    reward_scale: Saved[float] = 1.0
    """multiplies rewards for learning"""
    clip_coef: float = 0.8
    """how far a probability ratio may move in one round before it earns nothing more"""
    max_weight: float | None = None
    """cap on a turn's weight; 0 leaves all at 1. By default 2, or 0 where replies are long"""
    kl_coef: float | None = None
    """penalty on KL to the log's policy; by default 0.03, 0.5 unweighted, 2 for an expert"""
    vf_coef: float = 0.5
    """weight of the value loss"""
    max_grad_norm: float = 1.0
    """gradients are scaled down to this norm"""
    patience: int = 2
    """stop after this many rounds that do not beat the best held-out estimate"""
    min_effective_turns: float = 20
    """stop when the weights leave fewer turns than this"""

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
    """seeds the adapter, the held-out part and the order of minibatches"""
    eval_episodes: int = 100
    """episodes played with the starting, the cloned and the final policy; 0 skips them"""
    num_envs: int = 16
    """environments that play them side by side"""
    env_workers: int = 0
    """processes that run those environments; 0 runs them in this one"""
    eval_greedy: bool = False
    """evaluate the most likely action instead of sampling"""
    run_dir: str | None = None
    """a new folder for logs, checkpoint and adapter; by default one under runs/"""
    resume: str | None = None
    """continue the run in this folder, with its settings"""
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


# ------------------------------------------ Logged turns ------------------------------------------


@dataclass(eq=False)
class LoggedTurn(Turn):
    """A turn that another policy took. Its `logprobs` are those of the proximal policy."""

    behaviour: Tensor = field(default_factory=Tensor)  # (decisions,) as logged; empty if not
    weight: float = 1.0  # proximal / behaviour probability, capped
    following: Turn | None = None  # whose value is `next_value`; None after termination


Trajectory = list[LoggedTurn]  # one episode
Data = Split[LoggedTurn]  # trajectories, as `train` and `held_out`
Metrics = dict[str, Any]


def flatten(trajectories: list[Trajectory]) -> list[LoggedTurn]:
    return [turn for trajectory in trajectories for turn in trajectory]


def tokenize(prompter: "Prompter", episode: Record) -> Trajectory:
    """The turns that playing the episode online would have made, less any that cannot fit."""
    messages = episode["messages"]
    tools = episode.get("tools", [])
    turns = Trajectory()
    for index, message in enumerate(messages):
        if is_trained(message):
            with suppress(UsageError):
                turns.append(logged_turn(prompter, messages[:index], message, tools))
        if turns:  # a turn that is not trained on hands its reward to the last that is
            turns[-1].reward += prompter.args.reward_scale * message.get("reward", 0.0)

    for turn, following in pairwise(turns):
        turn.following = following
    # A time limit does not end the task, so the critic values the last observation.
    if turns and episode.get("truncated") and messages[-1]["role"] != "assistant":
        with suppress(UsageError):
            turns[-1].following = prompter.turn(messages, [], tools)
    return turns


def freeze(agent: ActorCritic, trajectories: list[Trajectory]) -> None:
    """Store the current policy's log-probabilities and values, which makes it the proximal one."""
    turns = flatten(trajectories)
    last_observations = []
    for trajectory in trajectories:
        if trajectory[-1].following:
            last_observations.append(trajectory[-1].following)

    for turn, logprobs, value in predict(agent, turns, last_observations):
        turn.logprobs = logprobs
        turn.value = value
    for turn in turns:
        turn.next_value = turn.following.value if turn.following else 0.0


# ------------------------------------------- Advantages -------------------------------------------

MAX_RATIO = 3.0  # the dual clip


def vtrace(
    rewards: NDArray[Any],  # (turns,) of one episode, as are the next three
    values: NDArray[Any],
    next_values: NDArray[Any],
    weights: NDArray[Any],  # with all at 1, this is GAE
    gamma: float,
    gae_lambda: float,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each turn's advantage, and the critic's target.

    An advantage takes its own action as given, so the turn's own weight enters only the target.
    """
    td_errors = rewards + gamma * next_values - values
    advantages = np.zeros(len(rewards))
    targets = np.zeros(len(rewards))
    correction = 0.0  # the next turn's target minus its value
    for t in reversed(range(len(rewards))):
        trace = gamma * gae_lambda * correction
        advantages[t] = td_errors[t] + trace
        correction = weights[t] * td_errors[t] + min(weights[t], 1.0) * trace
        targets[t] = values[t] + correction
    return advantages, targets


def estimate_vtrace(trajectory: Trajectory, gamma: float, gae_lambda: float) -> None:
    """Give each turn of one trajectory its advantage, and the critic its target."""
    advantages, targets = vtrace(
        rewards=np.array([turn.reward for turn in trajectory]),
        values=np.array([turn.value for turn in trajectory]),
        next_values=np.array([turn.next_value for turn in trajectory]),
        weights=np.array([turn.weight for turn in trajectory]),
        gamma=gamma,
        gae_lambda=gae_lambda,
    )
    for t, turn in enumerate(trajectory):
        turn.advantage = float(advantages[t])
        turn.target = float(targets[t])


def assign_advantages(trajectories: list[Trajectory], args: Args) -> None:
    """Weights, advantages and the critic's targets, for the policy last frozen."""
    if args.max_weight:
        for turn in flatten(trajectories):
            ratio = (turn.logprobs - turn.behaviour).sum().exp()
            turn.weight = ratio.clamp(1e-9, args.max_weight).item()
    for trajectory in trajectories:
        estimate_vtrace(trajectory, args.gamma, args.gae_lambda)


def normalize_advantages(turns: list[LoggedTurn]) -> None:
    """Centre the advantages under the weights, and bring weight x advantage to unit size."""
    weights = np.array([turn.weight for turn in turns])
    advantages = np.array([turn.advantage for turn in turns])
    advantages = advantages - np.average(advantages, weights=weights)
    advantages = advantages / max(np.std(weights * advantages), 1e-6)
    for turn, advantage in zip(turns, advantages.tolist(), strict=True):
        turn.advantage = advantage


def effective_turns(turns: list[LoggedTurn]) -> float:
    """How many equally weighted turns would carry as much information as these do."""
    weights = np.array([turn.weight for turn in turns])
    return float(weights.sum() ** 2 / np.square(weights).sum())


def explained_variance(turns: list[LoggedTurn]) -> float | None:
    """The share of the targets' variance that the critic predicted."""
    targets = np.array([turn.target for turn in turns])
    values = np.array([turn.value for turn in turns])
    return float(1 - np.var(targets - values) / np.var(targets)) if np.ptp(targets) else None


def estimate_gain(turns: list[LoggedTurn], before: list[LoggedTurn]) -> float:
    """What a round gained per turn: its objective, measured on turns it did not train on."""
    weights = np.array([turn.weight for turn in before])
    advantages = np.array([turn.advantage for turn in before])
    advantages = advantages - np.average(advantages, weights=weights)
    moves = []
    for new, old in zip(turns, before, strict=True):
        ratio = (new.logprobs - old.logprobs).exp().clamp(max=MAX_RATIO)  # (decisions,)
        moves.append((ratio - 1).sum().item())
    return float(np.mean(weights * np.array(moves) * advantages))


# ------------------------------------------- The losses -------------------------------------------


def cloning_loss(logprobs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Behaviour cloning: the negative log-likelihood of the logged decisions."""
    return -logprobs.sum(), {"bc_loss": -logprobs}


def ppo_loss(
    logprobs: Tensor,  # (decisions,) under the policy now, as are the next three
    proximal_logprobs: Tensor,  # under the policy at the start of the round
    behaviour_logprobs: Tensor,  # under the policy that made the log
    advantages: Tensor,  # already multiplied by their turns' weights
    clip_coef: float,
    kl_coef: float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy's loss, summed over decisions, and the terms to log as losses/NAME."""
    # Follow the advantage, but gain nothing by moving far from the proximal policy.
    log_ratio = logprobs - proximal_logprobs
    ratio = log_ratio.clamp(max=math.log(MAX_RATIO)).exp()
    clipped_ratio = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    policy_loss = torch.max(-advantages * ratio, -advantages * clipped_ratio)

    # KL from the behaviour policy, on its own samples: http://joschu.net/blog/kl-approx.html
    drift = (logprobs - behaviour_logprobs).clamp(max=10)  # so that exp stays finite
    behaviour_kl = drift.expm1() - drift
    loss = policy_loss.sum() + kl_coef * behaviour_kl.sum()

    return loss, {
        "policy_loss": policy_loss,
        "behaviour_kl": behaviour_kl,
        "approx_kl": log_ratio.expm1() - log_ratio,
        "clipfrac": ratio != clipped_ratio,
        "log_ratio": log_ratio.abs(),
    }


# ------------------------------------------- The update -------------------------------------------

BLOCK = 16  # turns that stay together in a minibatch because they share tokens


def backward(
    agent: ActorCritic, minibatch: list[LoggedTurn], cloning: bool, vf_coef: float
) -> dict[str, float]:
    """Accumulate one minibatch's gradient, pack by pack, and return its statistics."""
    stats = []
    for pack in agent.packs(ranks.share(minibatch)):
        logprobs, entropies, values = agent(pack)
        if cloning:
            loss, terms = cloning_loss(taken_logprobs(pack, logprobs))
        else:
            advantages = [turn.weight * turn.advantage for turn in pack]
            loss, terms = ppo_loss(
                logprobs=taken_logprobs(pack, logprobs),
                proximal_logprobs=torch.cat([turn.logprobs for turn in pack]).to(agent.device),
                behaviour_logprobs=torch.cat([turn.behaviour for turn in pack]).to(agent.device),
                advantages=per_decision(pack, advantages).to(agent.device),
                clip_coef=agent.args.clip_coef,
                kl_coef=agent.args.kl_coef or 0.0,
            )
        targets = values.new_tensor([turn.target for turn in pack])
        value_loss = 0.5 * (values - targets).square()  # (turns,)

        # Dividing by turns gives a token the same weight in any reply, pack and process.
        loss = (loss + vf_coef * value_loss.sum()) / len(minibatch)
        loss.backward()
        terms["value_loss"] = value_loss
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


def minibatches(
    turns: list[LoggedTurn], size: int, rng: np.random.Generator
) -> list[list[LoggedTurn]]:
    """Deal out blocks of like turns, so that a context is computed about once a pass."""
    shuffled = [turns[index] for index in rng.permutation(len(turns))]
    ordered = sorted(shuffled, key=lambda turn: turn.context)
    block = max(1, min(BLOCK, size // 4))
    dealt = []
    for start in rng.permutation(range(0, len(turns), block)):
        dealt += ordered[start : start + block]

    count = math.ceil(len(turns) / size)
    cuts = [len(turns) * number // count for number in range(count + 1)]
    return [dealt[start:end] for start, end in pairwise(cuts)]


def update(
    agent: ActorCritic, optimizer: Optimizer, turns: list[LoggedTurn], number: int, bar: Dashboard
) -> Metrics:
    """Pass `number` over the turns: one optimiser step on each minibatch."""
    args = agent.args
    cloning = number < args.bc_epochs
    label = f"Cloning {number + 1}" if cloning else f"PPO round {number + 1 - args.bc_epochs}"
    learning_rate = (args.bc_learning_rate if cloning else args.learning_rate) or 0.0
    # Advantages have unit size. The value loss needs it too, or small rewards would teach nothing.
    target_variance = float(np.var([turn.target for turn in turns]))
    vf_coef = args.vf_coef / max(target_variance, 0.01)

    rng = np.random.default_rng([args.seed, number])
    batches = minibatches(turns, args.minibatch_size or 1, rng)
    history, grad_norms = [], []
    for step, minibatch in enumerate(batches):
        # The rates fall to zero, so that what is measured after the pass has settled.
        remaining = 1 - step / len(batches)
        optimizer.param_groups[0]["lr"] = learning_rate * remaining
        optimizer.param_groups[1]["lr"] = args.critic_learning_rate * remaining

        optimizer.zero_grad()
        history.append(backward(agent, minibatch, cloning, vf_coef))
        grad_norms.append(optimizer_step(agent, optimizer))
        bar.advance(label, len(minibatch))
    return loss_metrics(history, grad_norms)


# -------------------------------------------- The loop --------------------------------------------


@dataclass
class Progress:
    """What a run must remember, besides its weights."""

    initial_eval: Metrics | None = None
    bc_eval: Metrics | None = None
    global_step: int = 0
    passes: int = 0  # of cloning, then of PPO
    gains: list[float] = field(default_factory=lambda: [0.0])  # held out, after round 0, 1, ...
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights with the highest gain
    stopped: str | None = None  # why, if the rounds ended early

    @property
    def best_round(self) -> int:
        """Of equal gains, as when nothing is held out, the last."""
        latest_first = reversed(range(len(self.gains)))
        return max(latest_first, key=lambda number: self.gains[number])


def clone(
    agent: ActorCritic, optimizer: Optimizer, data: Data, progress: Progress, bar: Dashboard
) -> Iterator[Metrics]:
    """Imitate the log, and fit the critic to its discounted returns. Yields each pass's metrics."""
    for trajectory in data.train + data.held_out:  # with every value still 0, these are the returns
        estimate_vtrace(trajectory, agent.args.gamma, gae_lambda=1.0)

    held_out = flatten(data.held_out)
    while progress.passes < agent.args.bc_epochs:
        metrics = update(agent, optimizer, flatten(data.train), progress.passes, bar)
        progress.passes += 1
        if held_out:
            freeze(agent, data.held_out)
            logprobs = torch.cat([turn.logprobs for turn in held_out])
            metrics["heldout/bc_loss"] = -logprobs.mean().item()
            metrics["heldout/explained_variance"] = explained_variance(held_out)
        yield metrics


def improve(
    agent: ActorCritic, optimizer: Optimizer, data: Data, progress: Progress, bar: Dashboard
) -> Iterator[Metrics]:
    """Rounds of PPO, for as long as the log supports them. Yields each round's metrics."""
    args = agent.args
    trajectories = data.train + data.held_out
    turns = flatten(data.train)
    held_out = flatten(data.held_out)
    first_round = progress.passes - args.bc_epochs  # above 0 in a resumed run
    if first_round >= args.ppo_rounds or progress.stopped:
        return

    if first_round == 0:
        agent.reference = copy_weights(agent.adapter)  # from here on, the clone
        progress.best = snapshot(agent)
        optimizer.state.clear()  # its moments are those of another loss

    # Where the log has no probabilities, the clone stands in for the policy that made it.
    unlogged = [turn for turn in turns + held_out if not len(turn.behaviour)]
    if first_round == 0 or unlogged:
        with agent.starting_policy():
            freeze(agent, trajectories)
    for turn in unlogged:
        turn.behaviour = turn.logprobs

    for number in range(first_round, args.ppo_rounds):
        if number > 0:  # before the first round, the clone has just been frozen
            freeze(agent, trajectories)
        assign_advantages(trajectories, args)
        support = effective_turns(turns)
        if number > 0 and support < args.min_effective_turns:
            progress.stopped = f"only {support:.0f} effective turns of the log support the policy"
            return

        normalize_advantages(turns)
        metrics = update(agent, optimizer, turns, progress.passes, bar)
        metrics["charts/effective_turns"] = support
        metrics["losses/explained_variance"] = explained_variance(turns)
        progress.passes += 1

        # Measure the round on the held-out episodes, and keep the best so far.
        gain = progress.gains[-1]
        if held_out:
            before = [replace(turn) for turn in held_out]
            freeze(agent, data.held_out)
            gain += estimate_gain(held_out, before)
            metrics["heldout/gain"] = gain
            metrics["heldout/explained_variance"] = explained_variance(before)
        progress.gains.append(gain)
        rounds_without_gain = number + 1 - progress.best_round
        if rounds_without_gain == 0:
            progress.best = snapshot(agent)
        elif rounds_without_gain >= args.patience:
            progress.stopped = f"{args.patience} round(s) brought no gain on the held-out episodes"
        yield metrics
        if progress.stopped:
            return


def train(args: Args, log: Log, data: Data, pool: Pool | None, run: RunFolder) -> dict[str, Any]:
    """Clone, improve, and keep the best round. Every pass is logged and saved."""
    agent, optimizer, state = build(args, run)
    if not log.returns():  # a log without rewards can only be cloned
        agent.critic.requires_grad_(False)
    progress = Progress(**state.get("progress", {}))
    if not state:
        progress.initial_eval = evaluate(agent, pool, "Before training")
        run.write_episodes(log)
    save(run, agent, optimizer, progress=vars(progress))

    turns_per_pass = len(flatten(data.train))
    total = (args.bc_epochs + args.ppo_rounds) * turns_per_pass
    with closing(Dashboard(run, progress.global_step, total, vars(args))) as bar:
        for phase in clone, improve:
            bar.stamp(progress.global_step)
            for metrics in phase(agent, optimizer, data, progress, bar):
                progress.global_step += turns_per_pass
                transcripts = data.transcripts(f"pass {progress.passes}")
                bar.log(bar.stamp(progress.global_step) | metrics, transcripts, "transcripts.jsonl")
                save(run, agent, optimizer, progress=vars(progress))
            if progress.bc_eval is None:
                progress.bc_eval = evaluate(agent, pool, "After cloning")

    rounds = len(progress.gains) - 1
    if rounds:
        reason = progress.stopped or "the last"
        kept = progress.best_round or "0, the clone"
        print(f"Stopped after round {rounds}: {reason}. Keeping round {kept}.")
        agent.load_state_dict(progress.best, strict=False)
    save(run, agent, optimizer, progress=vars(progress))
    return run.finish(summarize(agent, pool, log, progress))


# -------------------------------------- What the log decides --------------------------------------

SHORT_REPLY = 8  # tokens, on average; beyond it, a product of ratios is mostly near 0 or its cap
SURE = 0.7  # mean probability of the logged actions, above which the log is an expert's
ALIKE = 0.1  # spread of returns over their mean, under which the log is an expert's


def settle(args: Args, log: Log, pool: Pool | None, layout: Layout) -> dict[str, Any]:
    """The settings that were left to the log or, failing that, to the environment."""
    lengths = reply_lengths(log, layout)
    chosen = settle_policy(args, log, pool, lengths)
    scoring = chosen["action_mode"] == "score"
    returns = log.returns()
    logprobs = [reply.get("logprob", -math.inf) for reply in log.replies()]
    sureness = float(np.exp(logprobs).mean()) if scoring else 0.0

    ppo_rounds = args.ppo_rounds
    flaw = nothing_to_compare(sureness, returns)
    if ppo_rounds and flaw:
        warn(f"{flaw}, so PPO has nothing to compare. This run only clones.")
        ppo_rounds = 0

    expert = sign_of_an_expert(sureness, returns)
    bc_epochs = args.bc_epochs
    if bc_epochs < 0:
        bc_epochs = 3 if expert or not ppo_rounds else 1
    if not ppo_rounds and not bc_epochs:
        raise UsageError("Nothing to train: there is no round of PPO and --bc-epochs is 0.")

    max_weight = args.max_weight
    if max_weight is None:
        max_weight = 2.0 if scoring or np.mean(lengths) <= SHORT_REPLY else 0.0

    if args.kl_coef is not None:
        kl_coef = args.kl_coef
    elif expert:
        kl_coef = 2.0
    else:
        kl_coef = 0.03 if max_weight else 0.5

    if ppo_rounds:
        announce(log, scoring, expert, max_weight, kl_coef)
    return chosen | {
        "minibatch_size": args.minibatch_size or min(max(len(lengths) // 32, 8), 512),
        "max_weight": max_weight,
        "kl_coef": kl_coef,
        "bc_epochs": bc_epochs,
        "ppo_rounds": ppo_rounds,
    }


def nothing_to_compare(sureness: float, returns: list[float]) -> str | None:
    """Why the log holds no better and worse, if it does not."""
    if len(set(returns)) == 1:
        return f"Every return is equal ({returns[0]:g})"
    if sureness >= 1:
        return "Every logprob is 0: the log tried no alternatives"
    return None


def sign_of_an_expert(sureness: float, returns: list[float]) -> str | None:
    """Why the log looks like an expert's, if it does."""
    if sureness > SURE:
        return "The log seldom tries alternatives"
    if returns and np.std(returns) < ALIKE * abs(np.mean(returns)):
        return "The log's returns hardly vary"
    return None


def settle_policy(args: Args, log: Log, pool: Pool | None, lengths: list[int]) -> dict[str, Any]:
    """How the policy acts, how much history it reads, and how long its replies may be."""
    action_mode = args.action_mode
    unlisted = sum(reply["content"] not in reply.get("actions", ()) for reply in log.replies())
    if unlisted and action_mode == "score":
        raise UsageError(
            f"{unlisted:,} logged replies are not among their 'actions'. "
            "Use --action-mode generate."
        )
    if action_mode == "auto":
        action_mode = "generate" if unlisted else "score"
        listed = f"{unlisted:,} logged replies are not" if unlisted else "All logged replies are"
        print(f"{listed} among listed actions, so the policy will {action_mode} its replies.")

    history_turns = log.history_turns() if args.history_turns is None else args.history_turns
    if history_turns is None:
        history_turns = pool.preference("history_turns", -1) if pool else -1

    preferred_length = pool.preference("max_new_tokens", 64) if pool else 64
    cap = args.max_new_tokens or max(*lengths, preferred_length)
    cut = sum(length > cap for length in lengths)
    if cut and action_mode == "generate":
        warn(f"{cut:,} replies are longer than --max-new-tokens. Only their start is trained on.")
    return {"action_mode": action_mode, "history_turns": history_turns, "max_new_tokens": cap}


def resolve(args: Args, log: Log, pool: Pool | None) -> "Prompter":
    """Choose every setting that was left open. The prompter's `args` hold the result."""
    args = replace(args, **settings.normalize(vars(args), torch.cuda.is_available()))
    config = load_config(args)
    if not args.bc_learning_rate:  # gentle, since fast cloning erases what a model knew
        args.bc_learning_rate = args.learning_rate or (1e-3 if config.is_encoder_decoder else 1e-4)
    if args.learning_rate is None:
        args.learning_rate = 1e-3 if config.is_encoder_decoder else 4e-4
    if pool and not args.chat_template:
        args.chat_template = pool.preference("chat_template", None)

    with loading(args.model):
        prompter = Prompter(args, config)
    log.word_calls(prompter.spoken)
    prompter.args = replace(args, **settle(args, log, pool, prompter))
    settings.check_resume(vars(prompter.args))
    return prompter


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


def summarize(agent: Agent, pool: Pool | None, log: Log, progress: Progress) -> dict[str, Any]:
    """What summary.json holds. If a round of PPO was kept, this evaluates it."""
    final_eval = evaluate(agent, pool, "After PPO") if progress.best_round else progress.bc_eval
    return {
        "global_step": progress.global_step,
        "initial_eval": progress.initial_eval,
        "bc_eval": progress.bc_eval,
        "stopped": progress.stopped,
        "final_eval": final_eval,
        "data": log.summary(),
        "rounds": len(progress.gains) - 1,
        "kept_round": progress.best_round,
    }


def announce(
    log: Log, scoring: bool, expert: str | None, max_weight: float, kl_coef: float
) -> None:
    """Say what the log has decided about PPO."""
    logged = [scoring and "logprob" in reply for reply in log.replies()]
    if all(logged):
        print("The behaviour policy is given by the logged probabilities.")
    elif any(logged):
        print(
            f"The behaviour policy is given by the logged probabilities in {sum(logged):,} turns, "
            "and the frozen clone in the rest."
        )
    else:
        print("The behaviour policy is the frozen clone.")
    if expert:
        print(
            f"{expert}, so a KL penalty of {kl_coef} holds the policy. If the log is an expert's, "
            "cloning alone (--ppo-rounds 0) may do better."
        )
    elif not max_weight:
        print(f"Every turn has weight 1, so a KL penalty of {kl_coef} holds the policy.")


# ----------------------------------- Appendix: reading the log ------------------------------------

DEMO_ENV, DEMO_TURNS = "BabyAI-GoToRedBallNoDists-v0", 5000  # the log of a run that is given none


def open_log(args: Args) -> Log:
    need_rewards = args.ppo_rounds > 0
    if args.resume:  # a run keeps its episodes, whatever has become of --data
        log = read_log([Path(args.resume, "episodes.jsonl")], need_rewards=need_rewards)
    elif args.data:
        shape = Shape(args.messages_key, args.reward_key, args.skip_turns)
        log = read_log(args.data, shape, need_rewards, args.min_return)
    else:
        kwargs = parse_kwargs(args.env_kwargs)
        log = random_log(args.env_id or DEMO_ENV, kwargs, DEMO_TURNS, args.seed, args.min_return)
        log = ranks.join([log])[0]  # every process needs the same
    print(log)
    return log


def reply_lengths(log: Log, layout: Layout) -> list[int]:
    """In tokens, with the one that ends the turn."""
    return [len(layout.encode(layout.quote(reply["content"]))) + 1 for reply in log.replies()]


def logged_turn(
    prompter: Prompter, history: list[Message], reply: Message, tools: list[Tool]
) -> LoggedTurn:
    scoring = prompter.args.action_mode == "score"
    observed = prompter.turn(history, reply["actions"] if scoring else [], tools)
    turn = LoggedTurn(**vars(observed))
    if scoring:
        choice = reply["actions"].index(reply["content"])
        turn.taken = slice(choice, choice + 1)
        if "logprob" in reply:
            turn.behaviour = torch.tensor([reply["logprob"]])
    else:
        ids = (*prompter.encode(prompter.quote(reply["content"])), prompter.end_of_turn)
        turn.candidates = (ids[: prompter.args.max_new_tokens],)
    return turn


@torch.no_grad()
def predict(
    agent: ActorCritic, turns: list[LoggedTurn], observations: list[Turn]
) -> list[tuple[Turn, Tensor, float]]:
    """Each turn with its log-probabilities and value, and each observation with its value."""
    packs = [*agent.packs(turns), *agent.packs(observations)]
    hidden = ranks.rank > 0 or None
    results = []
    for pack in tqdm(ranks.share(packs), "Valuing", leave=False, unit=" packs", disable=hidden):
        logprobs, _, values = agent(pack)
        for index, value in enumerate(values.tolist()):
            taken = logprobs[index][pack[index].taken].tolist() if logprobs else []
            results.append((taken, value))

    predictions: list[tuple[Turn, Tensor, float]] = []
    for turn, (taken, value) in zip(flatten(packs), ranks.join(results), strict=True):
        predictions.append((turn, torch.tensor(taken), value))
    return predictions


def snapshot(agent: ActorCritic) -> dict[str, Tensor]:
    """A copy of the adapter and the critic, off the card."""
    weights = trainable_weights(agent)
    return {name: weight.detach().cpu().clone() for name, weight in weights.items()}


# -------------------------------------- Appendix: setting up --------------------------------------


def main(args: Args) -> dict[str, Any]:
    """Train as `args` say, and return what summary.json holds."""
    args = settings.inherit(args)
    connect(args)
    settings.check(vars(args), torch.cuda.device_count())
    if not args.data and not args.env_id:
        args = replace(args, env_id=DEMO_ENV)
    log = open_log(args)
    kwargs = parse_kwargs(args.env_kwargs)
    pool = None
    if args.env_id:
        pool = Pool(args.env_id, kwargs, args.num_envs, args.seed, args.env_workers)
    with closing(pool) if pool else nullcontext():
        prompter = resolve(args, log, pool)
        args = prompter.args
        if args.dry_run:
            return dry_run(log, partial(tokenize, prompter), prompter.tokenizer.decode)
        data = split(log, partial(tokenize, prompter), args.held_out, args.seed)
        with RunFolder(args.run_dir, args.resume) as run:
            return train(args, log, data, pool, run)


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
