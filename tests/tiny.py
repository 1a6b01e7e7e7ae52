"""Tiny random-weight models, and the plain transformers forward pass that the script is compared with."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import ppo_multiturn as ppo

TOY = str(Path(__file__).with_name("toy_envs.py"))
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like Qwen3's: earlier replies lose their thoughts.
REWRITING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
# Like Gemma's: no system role, and roles must alternate.
NO_SYSTEM = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}<s>" + CHATML
)
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "attention_dropout": 0.3,
}
GEMMA = {"sliding_window": 6, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 5.0}
LATENT = {name: value for name, value in SMALL.items() if name != "head_dim"} | {"num_key_value_heads": 4}
LATENT |= {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
BART = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 2), ("ffn_dim", 64))}
ARCHITECTURES = {  # name: (model type, config, chat template)
    "llama": ("llama", SMALL, CHATML),
    "qwen": ("qwen3", SMALL, REWRITING),
    "gemma": ("gemma2", SMALL | GEMMA, NO_SYSTEM),
    "mistral": ("mistral", SMALL | {"sliding_window": 6}, CHATML),
    "granite": ("granite", SMALL | {"logits_scaling": 3.0}, CHATML),
    "deepseek": ("deepseek_v3", LATENT, CHATML),  # keys and values of different widths
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.1}, None),
    "t5": ("t5", {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4}, None),
    "bart": ("bart", BART | {"d_model": 64, "init_std": 0.1}, None),
    # A mask cannot make a tree of these: ALiBi twice, a convolution, and two recurrences.
    "bloom": ("bloom", {"hidden_size": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.1}, None),
    "mpt": ("mpt", {"d_model": 64, "n_layers": 2, "n_heads": 4, "initializer_range": 0.1}, None),
    "lfm2": ("lfm2", SMALL | {"layer_types": ["conv", "full_attention"]}, CHATML),
    "griffin": ("recurrent_gemma", SMALL | {"num_hidden_layers": 3, "lru_width": 64}, CHATML),
    "mamba": ("mamba", {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 4}, None),
}
UNSHARED = {"t5", "bart", "bloom", "mpt", "lfm2", "griffin", "mamba"}


def tiny_tokenizer(template, seq2seq):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = ["<pad>", "</s>", "<s>", "<|im_start|>", "<|im_end|>"]
    words = ["system", "user", "assistant", "Action", "go", " north", "red", "blue", "wait", " too", " low", " high"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(words, trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet))
    if seq2seq:
        core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    end = "<|im_end|>" if template == CHATML else "</s>"  # pad equals EOS, as in SmolLM2
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=end, pad_token=end, chat_template=template
    )


def save_tiny_model(architecture, folder):
    model_type, settings, template = ARCHITECTURES[architecture]
    seq2seq = model_type in ("t5", "bart")
    tokenizer = tiny_tokenizer(template, seq2seq)
    ids = {"pad_token_id": 0, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": 2, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **ids, **settings)
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    kind.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def make_args(model, **settings):
    defaults = {
        "quantization": "none",
        "device": "cpu",
        "lora_rank": 4,
        "env_id": "GuessNumber-v0",
        "max_new_tokens": 5,
    }
    small = {"num_envs": 4, "num_steps": 3, "num_minibatches": 2, "total_timesteps": 24, "eval_episodes": 4}
    return ppo.Args(model=model, **defaults | small | settings)


def make_agent(model, trained=True, **settings):
    """An agent and its pool. A new adapter does nothing, so by default it is moved as training would move it."""
    args = make_args(model, **settings)
    pool = ppo.Pool(args.env_id, json.loads(args.env_kwargs), args.num_envs, args.seed)
    torch.manual_seed(args.seed)
    agent = ppo.Agent(ppo.resolve(args, pool))
    agent.rng.manual_seed(args.seed)
    if trained:
        for weight in trainable(agent):
            weight.data += 0.03 * torch.randn_like(weight)
    return agent, pool


def trainable(agent):
    return [*agent.adapter.values(), *agent.critic.parameters()]


def gradient(agent):
    flat = torch.cat([weight.grad.flatten() for weight in trainable(agent) if weight.grad is not None])
    agent.zero_grad()
    return flat


def flatten(trajectories):
    return [turn for trajectory in trajectories for turn in trajectory]


def plain_forward(agent, context, action):
    """One unpadded, unmasked, uncached pass: the log-softmax before each action token, and the value."""
    if agent.seq2seq:
        start = agent.model.config.decoder_start_token_id
        inputs = {"input_ids": torch.tensor([context]), "decoder_input_ids": torch.tensor([(start, *action)])}
        output, first = agent.model(**inputs, output_hidden_states=True, use_cache=False), 0
        hidden = output.decoder_hidden_states[-1]
    else:
        output = agent.model(input_ids=torch.tensor([context + action]), output_hidden_states=True, use_cache=False)
        hidden, first = output.hidden_states[-1], len(context) - 1
    return output.logits[0, first:-1].log_softmax(-1), agent.critic(hidden[0, first])[0]


def plain_policy(agent, turn):
    """What Agent.forward should give for one turn: log-probabilities, entropies and the value."""
    passes = [plain_forward(agent, turn.context, action) for action in turn.candidates]
    tokens = [
        table[range(len(action)), list(action)] for (table, _), action in zip(passes, turn.candidates, strict=True)
    ]
    if not agent.scoring:
        return tokens[0], torch.distributions.Categorical(logits=passes[0][0]).entropy(), passes[0][1]
    scores = torch.stack([own.mean() if agent.args.length_normalize else own.sum() for own in tokens])
    policy = torch.distributions.Categorical(logits=scores)
    return policy.logits, policy.entropy()[None], passes[0][1]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
