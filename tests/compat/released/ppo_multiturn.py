"""Online PPO for a language-model agent that acts over many turns, trained through a quantised LoRA adapter.

    python ppo_multiturn.py
    python ppo_multiturn.py --model HuggingFaceTB/SmolLM2-135M-Instruct --quantization none --env-id GuessNumber-v0

Where this departs from textbook PPO and from token-level RLHF, and why:
- A turn is the step. It has one reward, value and advantage, so no reward can land on the wrong token and a long
  observation cannot dilute credit.
- Where the environment lists actions the policy is a softmax over their scores, so no reply is ever invalid.
- Contexts and actions run through the model as one prefix tree, so each distinct token is computed once.
- The critic is a small head on the policy's trunk and the KL reference is a copy of the adapter: one model in memory.
- The entropy bonus starts high and is annealed to zero: a pretrained policy is too sure of itself to explore.
- Minibatches keep an episode's turns together, because they share their tokens.

To read it, start at `iterate` and follow its calls: `collect`, `judge`, `update`. They use the model only through
`Agent`, so all above that class can wait. `ranks` spans torchrun's processes; with one, `ranks.join` is just `list`.
docs/ppo_multiturn.md explains every flag and metric.
"""

import bisect
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import signature
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, distributed, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Adam, Optimizer
from torch.utils.checkpoint import checkpoint

from envs import Dashboard, Episode, Message, Pool, RunFolder, UsageError, command, parse_kwargs, ranks, settings
from envs.episodes import Tool
from envs.errors import EnvironmentFailure, loading, opening
from envs.layout import Layout


@dataclass
class Args:
    """Train a language model to act in a multi-turn text environment with PPO."""

    # The task
    env_id: str = "BabyAI-GoToRedBallNoDists-v0"
    """a registered id, module:Id-v0, or path/to/file.py:ClassName"""
    env_kwargs: str = "{}"
    """a JSON object of arguments for the environment"""
    env_workers: int = 0
    """processes that run the environments side by side, at most one each; 0 runs them in this one"""
    env_timeout: float = 120
    """seconds that a step or reset may take in a worker before it is restarted"""

    # The policy
    model: str = "google/flan-t5-small"
    """a Hugging Face causal or encoder-decoder model, by name or folder"""
    quantization: Literal["nf4", "int8", "none"] = "nf4"
    """how the frozen weights are stored"""
    lora_rank: int = 16
    """rank of a new adapter, which sits on every linear layer"""
    init_adapter: str | None = None
    """start from this adapter folder; the settings saved with it become the defaults"""
    action_mode: Literal["auto", "score", "generate"] = "auto"
    """score the listed actions, or generate free text; auto scores when the environment lists actions"""
    length_normalize: bool = False
    """score an action by its mean token log-probability, not the sum"""
    chat_template: str | None = None
    """a Jinja template in place of the model's; by default what the environment asks for"""
    chat_template_kwargs: str = "{}"
    """a JSON object of options for the template, such as {"enable_thinking": false}"""
    history_turns: int | None = None
    """earlier turns in the context, -1 for all; by default what the environment asks for, or all"""
    max_context_tokens: int = 2048
    """a longer context loses its oldest turns"""
    max_observation_tokens: int | None = None
    """a longer observation loses its middle"""
    max_new_tokens: int | None = None
    """length cap of a generated reply; by default what the environment asks for, or 64"""
    stop: tuple[str, ...] = ()
    """strings that end a generated reply"""

    # The batch
    total_timesteps: int = 2816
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
    """first iterations, in which only the value head learns; by default 3 if --init-adapter has no critic, else 0"""
    gamma: float = 0.9
    """discount for each turn"""
    gae_lambda: float = 0.8
    """0 trusts the critic after one turn; 1 waits for the real rewards"""
    reward_scale: float = 1.0
    """multiplies rewards for learning; the logs keep the environment's own"""
    clip_coef: float = 0.2
    """how far a probability ratio may move before it earns nothing more"""
    ent_coef: float = 0.1
    """weight of the entropy bonus"""
    anneal: bool = True
    """lower the learning rate and the entropy bonus over the run"""
    vf_coef: float = 0.5
    """weight of the value loss"""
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
    """iterations between plays of as many other episodes, whose best adapter is kept too; 0 is never"""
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
        return Path(self.resume, "adapter") if self.resume else Path(self.init_adapter) if self.init_adapter else None


Tokens = tuple[int, ...]
AnyTurn = TypeVar("AnyTurn", bound="Turn")


@dataclass(eq=False)
class Turn:
    """One step of one environment: what the model saw, what it did, and what that turned out to be worth."""

    context: Tokens
    candidates: tuple[Tokens, ...] = ()  # scoring: every admissible action; generating: the sampled reply alone
    overflowed: bool = False  # it lost history
    shortened: bool = False  # its observation was cut
    taken: slice = field(default_factory=lambda: slice(None))  # which of the policy's log-probabilities were acted on
    logprobs: Tensor = field(default_factory=Tensor)  # those, when sampled: one if scoring, one a token if generating
    value: float = 0.0
    reward: float = 0.0
    reply: Message = field(default_factory=dict)  # its entry in the episode log
    done: bool = False
    next_value: float = 0.0  # stays 0 after termination
    advantage: float = 0.0
    target: float = 0.0  # the turn's return, which the critic learns


# ---------------------------------------------------- The agent ----------------------------------------------------

DROP_BLOCK = 4  # overflow drops this many turns at a time, so that consecutive contexts still share their start
LOGITS_PER_CHUNK = 2**24
CACHE_FACTOR = 8  # a cache may hold this many times --micro-batch-tokens, as it is far smaller than activations


class Prompter(Layout):
    """Chooses what the model reads and may say. `Layout` puts that through the model's chat template."""

    def __init__(self, args: Args, config: Any) -> None:
        saved = args.adapter_dir and (args.adapter_dir / "tokenizer_config.json").exists()  # holds the prompt layout
        source = args.adapter_dir if saved else args.model
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        super().__init__(tokenizer, args, config.is_encoder_decoder)
        self.positions = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or math.inf

    def context(self, messages: list[Message], tools: Sequence[Tool], first_turn: int) -> Tokens:
        """The instructions, the task (the first observation, and the first after any logged examples), and the
        conversation from `first_turn` on."""
        system = [message for message in messages if message["role"] == "system"]
        dialogue = messages[len(system) :]
        examples = len(list(takewhile(lambda reply: "weight" in reply, dialogue[1::2])))
        task = [dialogue[2 * n] for n in sorted({0, examples}) if n < first_turn and self.args.history_turns != 0]
        return self.encode(self.render([*system, *task, *dialogue[2 * first_turn :]], tools))

    def candidates(self, actions: list[str]) -> tuple[Tokens, ...]:
        encoded = [self.encode(self.quote(action)) for action in actions]
        # An action that begins another would always outscore it, so then all must end explicitly.
        nested = any(longer[: len(shorter)] == shorter for shorter, longer in pairwise(sorted(encoded)))
        return tuple((*ids, self.end_of_turn) if nested or not ids else ids for ids in encoded)

    def turn(self, messages: list[Message], actions: list[str], tools: Sequence[Tool] = ()) -> Turn:
        """The turn that answers the last message, with as much history as the window and the token limit allow."""
        candidates, window = self.candidates(actions), self.args.history_turns
        since = partial(self.context, messages, tools)
        reply_room = max(map(len, candidates), default=self.args.max_new_tokens or 0)
        limit = min(self.args.max_context_tokens, self.positions - reply_room)
        now = sum(message["role"] == "assistant" for message in messages)
        first = 0 if window is None or window < 0 else max(0, now - window)
        if overflowed := len(context := since(first)) > limit:
            starts = [*range(first - first % DROP_BLOCK + DROP_BLOCK, now, DROP_BLOCK), now]
            fits = bisect.bisect(starts, False, hi=len(starts) - 1, key=lambda start: len(since(start)) <= limit)
            context = since(starts[fits])
        if len(context) > limit:
            raise UsageError(
                f"One turn needs {len(context)} tokens with no history and {limit} fit. Set --max-observation-tokens "
                "or raise --max-context-tokens; the model's own positions must also hold --max-new-tokens."
            )
        return Turn(context, candidates, overflowed, self.shorten(messages[-1]["content"]) != messages[-1]["content"])


class PrefixTree:
    """Sequences stored by prefix, and the model's output at each node. Kept through a rollout, it lets a turn build
    on the work of earlier turns. An update makes it stale."""

    def __init__(self, keep: bool = True) -> None:
        self.keep = keep  # keys and values; a tree that is used once needs none
        self.scores: dict[Any, tuple[Tensor, float]] = {}  # the policy and value of each turn that was scored
        self.nodes: dict[tuple[int, int], int] = {}  # (parent, token) -> node, numbered so that parents come first
        self.hidden: list[Tensor] = []  # (nodes, width) from each pass
        self.layers: list[Tensor] = []  # each layer's keys, then its values: (heads, room for nodes, head width)

    def trim(self, budget: int) -> None:
        if len(self.nodes) > CACHE_FACTOR * budget:
            self.nodes, self.hidden, self.layers = {}, [], []

    def add(self, sequence: Tokens) -> list[int]:
        """The sequence's path of nodes."""
        node = -1
        return [node := self.nodes.setdefault((node, token), len(self.nodes)) for token in sequence]

    def store(self, start: int, parts: list[Tensor]) -> None:
        """Keep the keys and values of the nodes from `start` on. Spare room saves copying all of them every time."""
        self.layers = self.layers or [part[:, :0] for part in parts]
        for number, (layer, part) in enumerate(zip(self.layers, parts, strict=True)):
            if layer.shape[1] < len(self.nodes):
                self.layers[number] = nn.functional.pad(layer, (0, 0, 0, len(self.nodes) * 3 // 2 - layer.shape[1]))
            self.layers[number][:, start : len(self.nodes)] = part

    def cache(self, rows: Tensor) -> Any:
        """A key-value cache whose rows hold the given nodes."""
        cache = transformers.DynamicCache()
        for number, (keys, values) in enumerate(zip(self.layers[::2], self.layers[1::2], strict=True)):
            cache.update(keys[:, rows].transpose(0, 1), values[:, rows].transpose(0, 1), number)
        return cache


def lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    """peft's LoRA layer in fewer kernels, and without its float32 copy of the inputs."""
    outputs: Tensor = layer.base_layer(inputs)
    down, up = (part["default"].weight.to(outputs.dtype).T for part in (layer.lora_A, layer.lora_B))
    narrow, scale = inputs.flatten(0, -2).to(outputs.dtype) @ down, layer.scaling["default"]
    return outputs if layer.disable_adapters else outputs.flatten(0, -2).addmm(narrow, up, alpha=scale).view_as(outputs)


def load_model(args: Args, config: Any, device: torch.device) -> Any:
    """The frozen, quantised model with a trainable adapter."""
    # Most CPUs are many times slower in bfloat16, and float16 would need loss scaling.
    fast_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = getattr(torch, args.dtype.replace("auto", "bfloat16" if fast_bfloat16 else "float32"))
    quantization: dict[str, Any] = {
        "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype},
        "int8": {"load_in_8bit": True, "llm_int8_threshold": 0.0},  # outlier columns would depend on the batch
    }
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}, "trust_remote_code": False}
    if args.quantization != "none":
        options["quantization_config"] = transformers.BitsAndBytesConfig(**quantization[args.quantization])
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    base = kind.from_pretrained(args.model, **options)
    lora = peft.LoraConfig(r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules="all-linear")
    if any("Mixer" in type(module).__name__ for module in base.modules()):
        lora.exclude_modules = ["out_proj", "dt_proj"]  # Mamba reads these weights directly, past any adapter
    lora.task_type = "SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM"
    if args.adapter_dir:
        with opening(args.adapter_dir):
            model: Any = peft.PeftModel.from_pretrained(base, args.adapter_dir, is_trainable=True)
    else:
        model = peft.get_peft_model(base, lora)
    model.eval()  # for good: with dropout, the policy that is trained would not be the one that played
    for module in model.modules():
        if type(module).__module__.startswith("bitsandbytes"):
            module.train()  # in eval mode these layers take CPU shortcuts that are inexact or bypass autograd
        if "default" in getattr(module, "lora_A", ()) and not (module.lora_variant or module.lora_bias["default"]):
            module.forward = partial(lora_forward, module)
        if type(module).__name__ == "NewGELUActivation":
            module.forward = nn.GELU(approximate="tanh").forward  # the same function in one kernel instead of eight
        if args.activation_checkpointing and isinstance(module, transformers.GradientCheckpointingLayer):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    return model


class LanguageModel(nn.Module):
    """Runs any architecture on many sequences, each distinct token once. It knows nothing of RL."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, self.device = args, torch.empty(0, device=args.device).device  # "cuda" gets its number
        self.scoring, self.tokens_computed = args.action_mode == "score", 0
        with loading(args.model):
            config = transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=False)
            self.prompter = Prompter(args, config)
            self.model = load_model(args, config, self.device)
        self.config, self.seq2seq = config.get_text_config(decoder=True), config.is_encoder_decoder
        accepted = signature(self.model.get_decoder().forward).parameters
        self.cache_name = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
        self.shares = not self.seq2seq and self.branches_are_isolated()

    def pad(self, rows: Sequence[Sequence[int]], side: str = "right") -> tuple[Tensor, Tensor]:
        """Padded ids and their mask. The mask comes from lengths, so no token is ever taken for padding."""
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1, padding_side=side)
        return ids.clamp(min=0).to(self.device), (ids >= 0).long().to(self.device)

    def trunk(self, ids: Tensor, cache: Any = None, use_cache: bool = False, **inputs: Any) -> tuple[Tensor, Any]:
        """The last hidden states, (rows, tokens, width), and the cache."""
        self.tokens_computed += ids.numel()
        output = self.model.get_decoder()(input_ids=ids, use_cache=use_cache, **{self.cache_name: cache}, **inputs)
        self.trunk_output = type(output)  # for `next_token_logprobs` to imitate
        return output.last_hidden_state, output.get(self.cache_name)

    def next_token_logprobs(self, hidden: Tensor) -> Tensor:  # (n, width) -> (n, vocabulary)
        """Run the model with its trunk bypassed. Calling the head by hand would skip some models' logit scaling."""
        decoder, ids = self.model.get_decoder(), torch.zeros((1, 1), dtype=torch.long, device=self.device)
        inputs = {"encoder_outputs": (hidden[None],), "decoder_input_ids": ids} if self.seq2seq else {"input_ids": ids}
        forward, decoder.forward = decoder.forward, lambda *_, **__: self.trunk_output(last_hidden_state=hidden[None])
        try:
            logits: Tensor = self.model.get_base_model()(**inputs).logits[0]
        finally:
            decoder.forward = forward
        return logits.float().log_softmax(-1)

    def decoder_inputs(self, contexts: Sequence[Tokens]) -> dict[str, Any]:
        """For an encoder-decoder model, each row's encoded context. Equal contexts are encoded once."""
        if not self.seq2seq:
            return {}
        numbers = {context: number for number, context in enumerate(dict.fromkeys(contexts))}
        ids, mask = self.pad(list(numbers))
        self.tokens_computed += ids.numel()
        encoded = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
        rows = [numbers[context] for context in contexts]
        return {"encoder_hidden_states": encoded[rows], "encoder_attention_mask": mask[rows]}

    def decoder_start(self, context: Tokens) -> Tokens:
        start = getattr(self.model.config, "decoder_start_token_id", None)
        return (self.config.bos_token_id if start is None else start,) if self.seq2seq else context

    def tree_inputs(self, tree: PrefixTree, nodes: list[int], first: int = 0) -> dict[str, Any]:
        """`nodes[first:]` as one row, where a token's position is its depth and it attends to its ancestors alone."""
        edges, column = list(tree.nodes), {node: index for index, node in enumerate(nodes)}
        ancestors = np.eye(len(nodes), dtype=bool)  # (query, key)
        for index, node in enumerate(nodes):
            ancestors[index] |= ancestors[column.get(edges[node][0], index)]
        depth = torch.tensor(ancestors.sum(1) - 1, device=self.device)
        ids = torch.tensor([[edges[node][1] for node in nodes[first:]]], device=self.device)
        if ancestors[-1].all():  # a single chain needs no mask, which leaves the fastest attention kernels free
            return {"ids": ids, "position_ids": depth[None, first:]}
        visible = {"full_attention": torch.tensor(ancestors[first:], device=self.device)}
        if window := getattr(self.config, "sliding_window", None):
            visible["sliding_attention"] = visible["full_attention"] & (depth[first:, None] - depth < window)
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
        dtype = self.model.get_input_embeddings().weight.dtype
        hide = torch.finfo(dtype).min  # the mask is additive, since eager attention misreads a boolean one
        masks = {kind: torch.where(visible[kind], 0.0, hide).to(dtype)[None, None] for kind in set(kinds)}
        mask = masks if len(masks) > 1 else masks[kinds[0]]
        return {"ids": ids, "position_ids": depth[None, first:], "attention_mask": mask}

    def grow(self, tree: PrefixTree, sequences: list[Tokens]) -> list[list[int]]:
        """Add the sequences to the tree, run the model on the nodes that are new, and return each one's path."""
        known = len(tree.nodes)
        paths = {sequence: tree.add(sequence) for sequence in dict.fromkeys(sequences)}
        nodes = sorted(set().union(*paths.values()))
        old = [node for node in nodes if node < known]
        if len(old) < len(nodes):
            cache = tree.cache(torch.tensor([old], dtype=torch.long)) if tree.keep else None
            hidden, cache = self.trunk(cache=cache, use_cache=tree.keep, **self.tree_inputs(tree, nodes, len(old)))
            tree.hidden.append(hidden[0])
            if tree.keep:
                tree.store(known, [part[0, :, len(old) :] for own in cache.layers for part in (own.keys, own.values)])
        return [paths[sequence] for sequence in sequences]

    @torch.no_grad()
    def branches_are_isolated(self) -> bool:
        """Whether a tree is safe in this architecture. All passes have one shape, so rounding cannot decide it."""
        tree = PrefixTree()
        try:
            inputs = self.tree_inputs(tree, sorted({*tree.add((1, 5, 5)), *tree.add((1, 9, 8))}))
            plain = self.trunk(**inputs)[0][0, -2:]  # the second branch
            other_sibling = self.trunk(**inputs | {"ids": inputs["ids"] + (inputs["ids"] == 5)})[0][0, -2:]
            stretched = self.trunk(**inputs | {"position_ids": 3 * inputs["position_ids"]})[0][0, -2:]
        except (KeyError, TypeError, ValueError, RuntimeError, IndexError):  # it takes no such mask or positions
            return False
        local = "local" in getattr(self.config, "attention_layers", ())  # GPT-Neo's window counts nodes, not positions
        return torch.allclose(plain, other_sibling, atol=1e-5) and not torch.equal(plain, stretched) and not local

    def hidden_states(self, pairs: list[tuple[Tokens, Tokens]], tree: PrefixTree) -> tuple[Tensor, list[list[int]]]:
        """Run each context with its continuation. Returns (nodes, width), and each pair's path through them."""
        sequences = [self.decoder_start(context) + continuation for context, continuation in pairs]
        if self.shares:
            tree.trim(self.args.micro_batch_tokens)
            paths = self.grow(tree, sequences)
            return torch.cat(tree.hidden), paths
        # Without a tree, each sequence takes a padded row, unless it begins another and can be read off that one.
        keys = [(pair[0] if self.seq2seq else (), sequence) for pair, sequence in zip(pairs, sequences, strict=True)]
        rows: list[tuple[Tokens, Tokens]] = []
        offset, length = {}, max(map(len, sequences))
        for source, sequence in sorted(set(keys), reverse=True):
            if not rows or (rows[-1][0], rows[-1][1][: len(sequence)]) != (source, sequence):
                rows.append((source, sequence))
            offset[source, sequence] = (len(rows) - 1) * length
        ids, _ = self.pad([sequence for _, sequence in rows])  # causal attention never reaches padding on the right
        hidden, _ = self.trunk(ids, **self.decoder_inputs([source for source, _ in rows]))
        return hidden.flatten(0, 1), [list(range(offset[key], offset[key] + len(key[1]))) for key in keys]

    def token_logprobs(self, hidden: Tensor, nodes: list[int], targets: list[int]) -> Tensor:
        """(2, targets): each target's log-probability after its node, and the entropy there. The vocabulary is wide,
        so it is computed a few nodes at a time and again in the backward pass instead of being kept."""

        def read(states: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
            logprobs = self.next_token_logprobs(states)
            entropy = logprobs.new_zeros(len(states)) if self.scoring else -(logprobs.exp() * logprobs).sum(-1)
            return torch.stack([logprobs[rows, tokens], entropy[rows]])

        distinct, row = torch.tensor(nodes, device=self.device).unique(return_inverse=True)
        tokens, size = torch.tensor(targets, device=self.device), max(1, LOGITS_PER_CHUNK // self.config.vocab_size)
        result = torch.zeros(2, len(targets), device=self.device)
        run = read if len(distinct) <= size else partial(checkpoint, read, use_reentrant=False)
        for number, states in enumerate(hidden[distinct].split(size)):
            inside = row // size == number
            result[:, inside] = run(states, row[inside] % size, tokens[inside])
        return result


class Agent(LanguageModel):
    """The policy, and a value head on its trunk. PPO plays through `act` and learns through `forward`."""

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        width, value_output = self.model.get_output_embeddings().in_features, nn.Linear(256, 1)
        for weight in value_output.parameters():
            nn.init.zeros_(weight)
        self.critic = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256), nn.Tanh(), value_output).to(self.device)
        if args.adapter_dir and (args.adapter_dir / "critic.safetensors").exists():
            with opening(args.adapter_dir):
                self.critic.load_state_dict(load_file(args.adapter_dir / "critic.safetensors"))
        self.adapter = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.reference = {name: weight.detach().clone() for name, weight in self.adapter.items() if args.kl_coef}
        self.rng = torch.Generator(self.device)

    @contextmanager
    def starting_policy(self) -> Iterator[None]:
        """Swap in the adapter's first weights. Disabling it would give the base model, even after --init-adapter."""
        current = {name: weight.data for name, weight in self.adapter.items()}
        for name, weight in self.adapter.items():
            weight.data = self.reference[name]
        try:
            yield
        finally:
            for name, weight in self.adapter.items():
                weight.data = current[name]

    def forward(self, pack: list[Turn], tree: PrefixTree | None = None) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Each turn's log-probabilities (of its candidates if scoring, of its tokens if generating), the entropy of
        each decision in it (one, or one a token), and its value."""
        actions = [action for turn in pack for action in turn.candidates]
        pairs = [(turn.context, ()) for turn in pack] + [(t.context, a[:-1]) for t in pack for a in t.candidates]
        hidden, paths = self.hidden_states(pairs, tree or PrefixTree(keep=False))  # the contexts, then the actions
        values = self.critic(hidden[[path[-1] for path in paths[: len(pack)]]].float()).squeeze(-1)
        if not actions:
            return [], [], values
        nodes = [node for a, path in zip(actions, paths[len(pack) :], strict=True) for node in path[-len(a) :]]
        logprobs, entropies = self.token_logprobs(hidden, nodes, [token for action in actions for token in action])
        lengths = [len(action) for action in actions]
        if not self.scoring:
            return list(logprobs.split(lengths)), list(entropies.split(lengths)), values
        scores = pad_sequence(list(logprobs.split(lengths)), batch_first=True).sum(1)
        if self.args.length_normalize:
            scores = scores / scores.new_tensor(lengths)
        policies = [own.log_softmax(0) for own in scores.split([len(turn.candidates) for turn in pack])]
        return policies, [-(policy.exp() * policy).sum(0, keepdim=True) for policy in policies], values

    def packs(self, turns: list[AnyTurn]) -> Iterator[list[AnyTurn]]:
        """Group turns into passes of at most --micro-batch-tokens, placing those that share the most together."""
        pack: list[AnyTurn] = []
        nodes, rows, last = 0, 0, Tokens()  # the pack's size as a tree and as padded rows, and its last sequence
        for turn in sorted(turns, key=lambda t: (0 if self.shares else len(t.context), t.context, t.candidates)):
            if pack and (turn.context, turn.candidates) == (pack[-1].context, pack[-1].candidates):
                pack.append(turn)  # a repeat is free
                continue
            branches = {action[:-1] for action in turn.candidates} or {()}
            alone = len(turn.context) + sum(map(len, branches))  # its nodes, if it shared nothing
            nodes += alone - sum(takewhile(bool, map(eq, last, turn.context)))  # less what it shares with the last
            last = turn.context + min(branches)
            rows += len(branches)
            size = nodes if self.shares else rows * (len(turn.context) + max(map(len, branches)))
            # Splitting a long episode would run its history again, so a pack may be a little larger than its turn.
            if pack and size > max(self.args.micro_batch_tokens, 1.25 * alone):
                yield pack
                pack, nodes, rows = [], alone, len(branches)
            pack.append(turn)
        if pack:
            yield pack

    def sample(self, logprobs: Tensor, greedy: bool) -> Tensor:
        running = logprobs.exp().cumsum(-1)  # one draw a row, where torch.multinomial makes one for every token
        drawn = running[..., -1:] * torch.rand(running[..., -1:].shape, generator=self.rng, device=self.device)
        return logprobs.argmax(-1) if greedy else (running[..., :-1] <= drawn).sum(-1)

    def generate(self, wave: list[Turn], tree: PrefixTree, greedy: bool) -> None:
        """Sample each turn's reply from the plain softmax, in padded rows with a key-value cache."""
        starts = [self.decoder_start(turn.context) for turn in wave]
        ids, mask = self.pad(starts, side="left")
        encoded = self.decoder_inputs([turn.context for turn in wave])
        sampled: dict[Turn, list[float]] = {turn: [] for turn in wave}  # a small tensor a token would fragment the heap
        cache, cached = None, 0  # and how many columns of `ids` it holds
        if self.shares and min(map(len, starts)) > 1:  # read the contexts as a tree, then give each row its own path
            tree.trim(self.args.micro_batch_tokens)
            paths = [path for pack in self.packs(wave) for path in self.grow(tree, [t.context[:-1] for t in pack])]
            nodes, _ = self.pad(paths, side="left")
            cache, cached = tree.cache(nodes), nodes.shape[1]
        for step in range(self.args.max_new_tokens or 0):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, cached:]
            seen = mask[:, cached:] if "mamba" in self.config.model_type else mask  # it masks inputs, not a past
            inputs = encoded or {"attention_mask": seen, "position_ids": positions}
            states, cache = self.trunk(ids[:, cached:], cache, use_cache=True, **inputs)
            hidden = states[:, -1]
            if step == 0:
                for turn, value in zip(wave, self.critic(hidden.float()).flatten().tolist(), strict=True):
                    turn.value, turn.candidates = value, ((),)
            logprobs = self.next_token_logprobs(hidden)
            tokens = self.sample(logprobs, greedy)[:, None]
            chosen = logprobs.gather(1, tokens)
            for turn, token, logprob in zip(wave, tokens[:, 0].tolist(), chosen[:, 0].tolist(), strict=True):
                turn.candidates = ((*turn.candidates[0], token),)
                sampled[turn].append(logprob)
            going = [row for row, turn in enumerate(wave) if not self.prompter.has_ended(turn.candidates[0])]
            if not going:
                break
            if cache is not None and len(going) < len(wave):
                cache.reorder_cache(torch.tensor(going, device=self.device))
            cached, wave = 0 if cache is None else ids.shape[1], [wave[row] for row in going]
            ids, mask = torch.cat([ids, tokens], 1)[going], nn.functional.pad(mask, (0, 1), value=1)[going]
            encoded = {name: tensor[going] for name, tensor in encoded.items()}
        for turn, own in sampled.items():
            turn.logprobs = torch.tensor(own)

    @torch.no_grad()
    def act(self, episodes: list[Episode], tree: PrefixTree, greedy: bool = False) -> list[tuple[Turn, Message]]:
        """Answer each episode: the turn to learn from, and the reply for the environment."""
        turns = [self.prompter.turn(e.messages, e.actions if self.scoring else [], e.tools) for e in episodes]
        if not self.scoring:
            ordered = sorted(turns, key=lambda turn: turn.context)
            longest = max(len(turn.context) for turn in turns) + (self.args.max_new_tokens or 0)
            size = max(1, CACHE_FACTOR * self.args.micro_batch_tokens // longest)
            for start in range(0, len(turns), size):
                self.generate(ordered[start : start + size], tree, greedy)
            return [(turn, {"content": self.prompter.reply_text(turn.candidates[0])}) for turn in turns]
        if not all(turn.candidates for turn in turns):
            raise UsageError("The environment listed no actions to score. List some, or use --action-mode generate.")
        for pack in self.packs([turn for turn in turns if (turn.context, turn.candidates) not in tree.scores]):
            policies, _, values = self(pack, tree)
            for turn, policy, value in zip(pack, policies, values.tolist(), strict=True):
                tree.scores[turn.context, turn.candidates] = policy, value
        answers = []
        for turn, episode in zip(turns, episodes, strict=True):
            policy, turn.value = tree.scores[turn.context, turn.candidates]
            choice = int(policy.argmax() if greedy else policy.exp().multinomial(1, generator=self.rng))
            turn.taken, turn.logprobs = slice(choice, choice + 1), policy[choice : choice + 1].cpu()
            answers.append((turn, {"content": episode.actions[choice], "actions": episode.actions}))
        return answers


# ---------------------------------------------------- Collecting ----------------------------------------------------


@torch.no_grad()
def collect(agent: Agent, pool: Pool, num_steps: int) -> list[list[Turn]]:
    """Play `num_steps` turns in every environment. Returns one trajectory each, which may span several episodes."""
    trajectories: list[list[Turn]] = [[] for _ in pool.episodes]
    unplayed: dict[Turn, Turn] = {}  # a next observation that nobody will answer -> the turn that led to it
    tree = PrefixTree()
    for step in range(num_steps):
        answers = agent.act(pool.episodes, tree)
        stepped = pool.step([reply | {"logprob": turn.logprobs.sum().item()} for turn, reply in answers])
        for trajectory, (turn, _), episode in zip(trajectories, answers, stepped, strict=True):
            if trajectory and not trajectory[-1].done:
                trajectory[-1].next_value = turn.value
            trajectory.append(turn)
            turn.reply, turn.reward, turn.done = episode.messages[-2], episode.messages[-2]["reward"], episode.done
            # Neither a time limit nor the end of the rollout ends the task: the critic estimates what would follow.
            if not episode.terminated and (episode.truncated or step == num_steps - 1):
                actions = episode.actions if agent.scoring else []
                unplayed[Turn(agent.prompter.turn(episode.messages, actions, episode.tools).context)] = turn
    for pack in agent.packs(list(unplayed)):
        for following, value in zip(pack, agent(pack, tree)[2].tolist(), strict=True):
            unplayed[following].next_value = value
    return trajectories


def policy_of(agent: Agent) -> Callable[[list[Episode]], list[Message]]:
    tree = PrefixTree()
    agent.rng.manual_seed(agent.args.seed * ranks.size + ranks.rank)
    return lambda episodes: [reply for _, reply in agent.act(episodes, tree, agent.args.eval_greedy)]


def evaluate(agent: Agent, pool: Pool | None, label: str) -> dict[str, float] | None:
    count = agent.args.eval_episodes
    return pool.evaluate(policy_of(agent), count, label) if pool and count else None


# ---------------------------------------------------- Advantages ----------------------------------------------------


@torch.no_grad()
def shape_rewards(agent: Agent, turns: list[Turn], reward_scale: float, kl_coef: float) -> float | None:
    """Scale each turn's reward and charge it for its KL to the starting policy. Returns the mean KL, if charged."""
    for turn in turns:
        turn.reward *= reward_scale
    if kl_coef == 0:
        return None
    total = 0.0
    with agent.starting_policy():
        for pack in agent.packs(turns):
            for turn, reference in zip(pack, agent(pack)[0], strict=True):
                kl = (turn.logprobs - reference[turn.taken].cpu()).sum().item()
                turn.reward -= kl_coef * kl
                total += kl
    return float(np.mean(ranks.join([total / len(turns)])))


def estimate_advantages(trajectory: list[Turn], gamma: float, gae_lambda: float) -> None:
    """GAE over turns. The end of an episode cuts the trace, whether it terminated or was truncated."""
    advantage = 0.0
    for turn in reversed(trajectory):
        surprise = turn.reward + gamma * turn.next_value - turn.value
        advantage = surprise + (0.0 if turn.done else gamma * gae_lambda * advantage)
        turn.advantage, turn.target = advantage, advantage + turn.value
        turn.reply |= {"value": turn.value, "advantage": advantage}


def judge(trajectories: list[list[Turn]], args: Args) -> None:
    for trajectory in trajectories:
        estimate_advantages(trajectory, args.gamma, args.gae_lambda)


# ---------------------------------------------------- The update ----------------------------------------------------

ENOUGH_ENTROPY = 2.3  # nats a turn, as of ten equal choices; paying for more would turn free text into noise


def descend(agent: Agent, optimizer: Optimizer) -> float:
    """Add up the gradients of all processes, clip them, and step if they are finite. Returns their norm."""
    weights = [weight for weight in agent.parameters() if weight.requires_grad]
    if ranks.size > 1:
        flat = torch.cat([(torch.zeros_like(own) if own.grad is None else own.grad).flatten() for own in weights])
        distributed.all_reduce(flat)
        for weight, gradient in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = gradient.view_as(weight)
    norm = nn.utils.clip_grad_norm_(weights, agent.args.max_grad_norm).item()
    if math.isfinite(norm):
        optimizer.step()
    return norm


def backward(agent: Agent, minibatch: list[Turn], ent_coef: float) -> dict[str, float]:
    """Accumulate one minibatch's PPO gradient, pack by pack, and return its statistics."""
    args, stats = agent.args, []
    for pack in agent.packs(minibatch):
        logprobs, entropies, values = agent(pack)
        # One entry for each decision: a turn when scoring, a token when generating.
        new = torch.cat([own[turn.taken] for turn, own in zip(pack, logprobs, strict=True)])
        log_ratio = new - torch.cat([turn.logprobs for turn in pack]).to(agent.device)
        advantages = new.new_tensor([turn.advantage for turn in pack for _ in turn.logprobs])

        # PPO's objective: follow the advantage, but gain nothing by moving far from the policy that played.
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = torch.max(-advantages * ratio, -advantages * clipped)
        value_loss = 0.5 * (values - values.new_tensor([turn.target for turn in pack])).square()
        entropy = torch.stack([own.sum() for own in entropies])
        bonus = entropy.clamp(max=ENOUGH_ENTROPY)
        loss = policy_loss.sum() - ent_coef * bonus.sum() + args.vf_coef * value_loss.sum()
        # Dividing by turns gives a token the same weight in any reply, pack and process.
        (loss / (len(minibatch) * ranks.size)).backward()

        losses = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        drift = {"approx_kl": ratio - 1 - log_ratio, "clipfrac": ratio != clipped, "log_ratio": log_ratio.abs()}
        stats.append({name: tensor.tolist() for name, tensor in (losses | drift).items()})
    return ranks.average(stats)


def minibatches(agent: Agent, trajectories: list[list[Turn]]) -> Iterator[list[Turn]]:
    """Shuffle whole trajectories, so that turns which share tokens stay together, and cut equal parts."""
    count = agent.args.num_minibatches
    for _ in range(agent.args.update_epochs):
        order = torch.randperm(len(trajectories), generator=agent.rng, device=agent.device).tolist()
        turns = [turn for index in order for turn in trajectories[index]]
        for number in range(count):
            yield turns[len(turns) * number // count : len(turns) * (number + 1) // count]


def update(agent: Agent, optimizer: Optimizer, trajectories: list[list[Turn]], ent_coef: float) -> dict[str, float]:
    """Normalise the advantages, then take one optimiser step on each minibatch."""
    args, turns = agent.args, [turn for trajectory in trajectories for turn in trajectory]
    if len(turns) < args.num_minibatches:
        raise UsageError(f"Nothing to train on: {len(turns)} turns cannot fill {args.num_minibatches} minibatches.")
    advantages, targets = np.array(ranks.join((turn.advantage, turn.target) for turn in turns)).T
    # Without a floor on the spread, a batch with no reward in it would blow the critic's noise up to full size.
    mean, spread = advantages.mean() if len(advantages) > 1 else 0.0, max(advantages.std(), 0.1)
    for turn in turns:
        turn.advantage = float((turn.advantage - mean) / spread)

    history, steps, skipped = defaultdict(list), 0, 0
    for minibatch in minibatches(agent, trajectories):
        optimizer.zero_grad()
        for name, value in backward(agent, minibatch, ent_coef).items():
            history[name].append(value)
        if steps and args.target_kl is not None and history["approx_kl"][-1] > args.target_kl:
            break
        if math.isfinite(grad_norm := descend(agent, optimizer)):
            history["grad_norm"].append(grad_norm)
            steps += 1
        else:
            skipped += 1
    return {
        "losses/initial_log_ratio": history.pop("log_ratio")[0],
        **{f"losses/{name}": float(np.mean(series)) for name, series in history.items()},
        "losses/explained_variance": float(1 - advantages.var() / targets.var()) if targets.var() > 0 else 0.0,
        "losses/optimizer_steps": steps,
        "losses/skipped_steps": skipped,
    }


# ------------------------------------------------ Saving and loading ------------------------------------------------


@dataclass
class Progress:
    kl_coef: float
    initial_eval: dict[str, float] | None
    iteration: int = 0
    global_step: int = 0
    best_step: int | None = None  # of the highest return in validation
    best_return: float = -math.inf


def build(args: Args, run: RunFolder) -> tuple[Agent, Optimizer, dict[str, Any]]:
    """The agent and its optimiser, new or as the run's checkpoint has them, and the rest of that checkpoint."""
    state = run.read_checkpoint(partial(torch.load, map_location="cpu", weights_only=True)) if args.resume else {}
    print(f"Loading {args.model} (quantization {args.quantization}) on {args.device}. The run's folder is {run.path}")
    torch.manual_seed(args.seed)
    agent = Agent(args)
    if not agent.shares and not agent.seq2seq:
        print("This architecture cannot keep the branches of a prefix tree apart, so sequences run as unshared rows.")
    groups: list[dict[str, Any]] = [{"params": agent.adapter.values()}, {"params": agent.critic.parameters()}]
    optimizer = Adam(groups, lr=args.critic_learning_rate, eps=1e-5, fused=True)
    if state:
        agent.model.load_state_dict(state.pop("adapter"), strict=False)
        agent.critic.load_state_dict(state.pop("critic"))
        agent.reference = {name: weight.to(agent.device) for name, weight in state.pop("reference").items()}
        optimizer.load_state_dict(state.pop("optimizer"))
        run.rewind_logs(state["log_sizes"])
    return agent, optimizer, state


def save(run: RunFolder, agent: Agent, optimizer: Optimizer, **state: Any) -> None:
    """Write the checkpoint, and beside it a plain PEFT adapter."""
    state |= {"adapter": agent.adapter, "critic": agent.critic.state_dict(), "reference": agent.reference}

    def write(stage: Path) -> None:
        torch.save(state | {"optimizer": optimizer.state_dict()}, stage / "checkpoint.pt")
        agent.model.save_pretrained(stage / "adapter", save_embedding_layers=False)
        agent.prompter.tokenizer.save_pretrained(stage / "adapter")  # with the prompt layout as its chat template
        if state["critic"]["3.weight"].any():  # its output layer is zero until it has seen a reward
            save_file(state["critic"], stage / "adapter/critic.safetensors")

    run.save(vars(agent.args), state, write)


# ----------------------------------------------------- Settings -----------------------------------------------------


def check(args: Args) -> None:
    """Refuse bad settings before the model loads."""
    settings.check(vars(args), torch.cuda.device_count())
    batch = f"--num-envs x --num-steps is {args.num_envs * args.num_steps} turns an iteration in each process"
    if args.num_minibatches > args.num_envs * args.num_steps:
        raise UsageError(f"{batch}, too few for {args.num_minibatches} minibatches. Lower --num-minibatches.")
    if 0 < args.total_timesteps < args.num_envs * args.num_steps * ranks.size:
        raise UsageError(f"{batch}, more than the whole run. Lower one of them, or raise --total-timesteps.")
    if args.eval_every and not args.eval_episodes:
        raise UsageError("--eval-every plays --eval-episodes episodes each time. Set that above 0.")
    if args.adaptive_kl is not None and not (args.adaptive_kl and args.kl_coef):
        raise UsageError("--adaptive-kl adapts a penalty towards a target. Set both it and --kl-coef above 0.")


def connect(args: Args) -> None:
    """Under torchrun, meet the other processes and take a card."""
    if distributed.is_torchelastic_launched() and not distributed.is_initialized():
        if on_cards := args.device != "cpu" and torch.cuda.is_available():
            torch.cuda.set_device(distributed.get_node_local_rank())
        distributed.init_process_group("cpu:gloo,cuda:nccl" if on_cards else "gloo")
        ranks.connect(distributed.get_rank(), distributed.get_world_size(), distributed.all_gather_object)


def resolve(args: Args, pool: Pool) -> Args:
    """Settle every setting that was left to the environment or the adapter."""
    mode, warmup = args.action_mode, args.critic_warmup
    if mode == "auto":
        listed = len(pool.episodes[0].actions)
        mode = "score" if listed else "generate"
        print(f"{args.env_id} lists {listed or 'no'} actions, so the policy will {mode} its replies.")
    if warmup is None and args.init_adapter and not Path(args.init_adapter, "critic.safetensors").exists():
        warmup = 3  # a new critic's advantages are noise, which would undo what the adapter knows
        print(f"The adapter has no critic, so the first {warmup} iterations are a warm-up that trains only a critic.")
    with loading(args.model):
        config = transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=False)
    rate = 5e-4 if config.is_encoder_decoder else 1e-4
    return replace(
        args,
        **settings.normalize(vars(args), torch.cuda.is_available()),
        learning_rate=rate if args.learning_rate is None else args.learning_rate,
        action_mode=mode,
        critic_warmup=warmup or 0,
        chat_template=args.chat_template or pool.preference("chat_template", None),
        history_turns=pool.preference("history_turns", -1) if args.history_turns is None else args.history_turns,
        max_new_tokens=args.max_new_tokens or pool.preference("max_new_tokens", 64),
    )


# ------------------------------------------------------ The run ------------------------------------------------------


def schedule(agent: Agent, optimizer: Optimizer, progress: Progress) -> float:
    """Set this iteration's seed, its learning rate, and whether the adapter learns. Returns its entropy coefficient."""
    args = agent.args
    seed = (args.seed * 1_000_003 + progress.iteration + 1) * ranks.size + ranks.rank
    agent.rng.manual_seed(seed % 2**63)  # leaves no random state to save
    remaining = 1 - progress.global_step / args.total_timesteps if args.anneal else 1.0
    optimizer.param_groups[0]["lr"] = (args.learning_rate or 0.0) * min(1.0, 2 * remaining)
    for weight in agent.adapter.values():
        weight.requires_grad_(progress.iteration >= (args.critic_warmup or 0))
    return args.ent_coef * remaining


def iterate(agent: Agent, optimizer: Optimizer, pool: Pool, progress: Progress) -> tuple[dict[str, Any], list[Episode]]:
    """One iteration of PPO: play, judge, update. Returns the metrics, and the episodes that ended."""
    args, started, tokens_before = agent.args, time.perf_counter(), agent.tokens_computed
    ent_coef = schedule(agent, optimizer, progress)
    trajectories = collect(agent, pool, args.num_steps)
    turns = [turn for trajectory in trajectories for turn in trajectory]
    kl = shape_rewards(agent, turns, args.reward_scale, progress.kl_coef)
    judge(trajectories, args)
    losses = update(agent, optimizer, trajectories, ent_coef)

    played_turns = sum(ranks.join([len(turns)]))
    progress.iteration += 1
    progress.global_step += played_turns
    finished, played = pool.metrics([turn.reply for turn in turns])
    cut = [not (agent.scoring or agent.prompter.has_ended(turn.candidates[0])) for turn in turns]
    metrics = {
        "global_step": progress.global_step,
        **played,
        "charts/cut_rate": np.mean(ranks.join(cut)),
        "charts/overflow_rate": np.mean(ranks.join(turn.overflowed for turn in turns)),
        "charts/observation_cut_rate": np.mean(ranks.join(turn.shortened for turn in turns)),
        "charts/tokens_per_turn": (agent.tokens_computed - tokens_before) / len(turns),
        "charts/SPS": played_turns / (time.perf_counter() - started),
        "charts/learning_rate": optimizer.param_groups[0]["lr"],
        "charts/ent_coef": ent_coef,
        **losses,
    }
    if kl is not None:
        metrics |= {"losses/reference_kl": kl, "charts/kl_coef": progress.kl_coef}
        if args.adaptive_kl:
            progress.kl_coef *= 1 + min(max(kl / args.adaptive_kl - 1, -0.2), 0.2)
    if args.eval_every and progress.iteration % args.eval_every == 0:
        metrics |= pool.validate(policy_of(agent), args.eval_episodes)
        if metrics["validation/mean_return"] >= progress.best_return:
            progress.best_step, progress.best_return = progress.global_step, metrics["validation/mean_return"]
    return metrics, finished


def plan(args: Args) -> int:
    """Say what the batch is. Returns the turns of the whole run."""
    num_envs = args.num_envs * ranks.size
    batch_size = num_envs * args.num_steps
    iterations = args.total_timesteps // batch_size
    if iterations:
        print(
            f"{num_envs} environments x {args.num_steps} turns = {batch_size} turns an iteration, learned from in "
            f"{args.num_minibatches} minibatches for {args.update_epochs} epoch(s); {iterations} iterations make "
            f"{iterations * batch_size:,} turns."
        )
    return iterations * batch_size


def train(args: Args, pool: Pool, run: RunFolder) -> dict[str, Any]:
    total = plan(args)
    agent, optimizer, state = build(args, run)
    if state:
        progress = Progress(**state["progress"])
        pool.load_state_dict(state["pool"])
    else:
        progress = Progress(args.kl_coef, evaluate(agent, pool, "Before training" if total else "Evaluation"))
    save(run, agent, optimizer, progress=vars(progress), pool=pool.state_dict())

    with closing(Dashboard(run, progress.global_step, total, vars(args))) as dashboard:
        while progress.global_step < total:
            try:
                metrics, finished = iterate(agent, optimizer, pool, progress)
            except EnvironmentFailure:  # raised while playing, so the weights are those of the last update
                if ranks.size == 1:  # the other processes would not come to the save
                    save(run, agent, optimizer, progress=vars(progress), pool=pool.state_dict())
                raise
            dashboard.log(metrics, [episode.record() for episode in finished])
            due = progress.iteration % args.save_every == 0 or progress.global_step >= total
            if due or progress.best_step == progress.global_step or run.stopping:
                save(run, agent, optimizer, progress=vars(progress), pool=pool.state_dict())

    final_eval = evaluate(agent, pool, "After training") if progress.iteration else progress.initial_eval
    summary = {"global_step": progress.global_step, "initial_eval": progress.initial_eval, "final_eval": final_eval}
    if progress.best_step:
        peft.set_peft_model_state_dict(agent.model, load_file(run.path / "best_adapter/adapter_model.safetensors"))
        best_eval = evaluate(agent, pool, f"The best adapter, from turn {progress.best_step:,}")
        summary |= {"best_step": progress.best_step, "best_eval": best_eval}
    return run.finish(summary)


def main(args: Args) -> dict[str, Any]:
    """Train as `args` say, and return what summary.json holds."""
    connect(args)
    check(args)
    kwargs = parse_kwargs(args.env_kwargs)
    with closing(Pool(args.env_id, kwargs, args.num_envs, args.seed, args.env_workers, args.env_timeout)) as pool:
        args = resolve(args, pool)
        settings.check_resume(vars(args))
        with RunFolder(args.run_dir, args.resume) as run:
            return train(args, pool, run)


def cli() -> None:
    transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    with command():
        main(settings.parse(Args))
    if distributed.is_initialized():  # not after an error, when it could wait for processes that are still training
        distributed.destroy_process_group()


if __name__ == "__main__":
    cli()
