"""Read and check the flags of either script, which needs no model."""

import json
import re
import sys
from collections.abc import Sequence
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import tyro

from envs.errors import UsageError
from envs.pool import ranks
from envs.pool.loader import parse_kwargs
from envs.run import flags

Args = TypeVar("Args")

COUNTS = "num_envs num_steps num_minibatches minibatch_size update_epochs save_every lora_rank patience"
AT_LEAST_ONE = f"{COUNTS} micro_batch_tokens max_context_tokens max_new_tokens".split()
AT_LEAST_ZERO = (
    "total_timesteps ppo_rounds critic_warmup skip_turns held_out seed env_workers eval_episodes eval_every "
    "learning_rate bc_learning_rate critic_learning_rate gamma gae_lambda reward_scale clip_coef ent_coef vf_coef "
    "max_grad_norm target_kl kl_coef adaptive_kl max_weight min_effective_turns"
)
LOWEST = {
    **dict.fromkeys(AT_LEAST_ZERO.split(), 0),
    **dict.fromkeys(AT_LEAST_ONE, 1),
    "history_turns": -1,
    "bc_epochs": -1,
    "max_observation_tokens": 32,
    "env_timeout": 0.01,
    "min_return": -sys.maxsize,
}
SHARES = ("gamma", "gae_lambda", "held_out")
MACHINE = "device dtype micro_batch_tokens activation_checkpointing env_workers env_timeout"
FREE_ON_RESUME = f"{MACHINE} resume run_dir total_timesteps ppo_rounds save_every track dry_run".split()
# An adapter is the same policy, and its critic means the same, only under these settings. So they are saved with it.
POLICY = "model quantization action_mode length_normalize history_turns max_context_tokens max_new_tokens stop"
LAYOUT = "chat_template_kwargs max_observation_tokens"
SAVED_WITH_ADAPTER = f"{POLICY} {LAYOUT} gamma reward_scale env_id env_kwargs".split()


def parse(kind: type[Args], argv: Sequence[str] | None = None) -> Args:
    """Read the flags. A resumed run's settings, or those saved with an adapter, stand in for the defaults."""
    args = tyro.cli(kind, args=argv, default=kind(**_saved(tyro.cli(kind, args=argv))))
    if isinstance(args, flags.Flags):
        args.named = set(vars(args))  # `inherit` has nothing left to decide
    return args


def inherit(args: Args) -> Args:
    """What `parse` does, for flags that were set in Python: those not given take their saved values."""
    settings = vars(args)
    if not (settings["resume"] or settings["init_adapter"]) or (given := flags.given(args)) >= settings.keys():
        return args
    saved = {name: value for name, value in _saved(args).items() if name not in given}
    return type(args)(**settings | saved)


def saved_with_adapter(args: Any) -> list[str]:
    return list(dict.fromkeys([*SAVED_WITH_ADAPTER, *flags.marked_saved(args)]))


def check(settings: dict[str, Any], cuda_devices: int) -> None:
    flags.to_json(settings)
    for name, low in LOWEST.items():  # a flag that a user adds may have any value
        value, high = settings.get(name), 1 if name in SHARES else sys.maxsize
        if isinstance(value, int | float) and not low <= value <= high:
            allowed = f"between {low} and 1" if high == 1 else "finite" if low < -1 else f"finite and at least {low}"
            raise UsageError(f"{flags.spelled(name)} is {value}. It must be {allowed}.")
    parse_kwargs(settings["chat_template_kwargs"], "--chat-template-kwargs", '{"enable_thinking": false}')
    device = settings["device"]
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise UsageError(f"Unknown device {device}. Use --device auto, cpu, cuda or cuda:N.")
    if device.startswith("cuda") and int(device[5:] or 0) >= cuda_devices:
        raise UsageError(f"PyTorch sees no CUDA device {device}. Install a CUDA build, or use --device cpu.")
    if ranks.size > 1 and ":" in device:
        raise UsageError("Under torchrun each process takes a card of its own. Use --device cuda.")
    adapter = Path(settings["resume"], "adapter") if settings["resume"] else settings["init_adapter"]
    base = _base_model(adapter) if adapter else None
    if base and Path(base).name.casefold() != Path(settings["model"]).resolve().name.casefold():
        raise UsageError(
            f"{adapter} is an adapter of another base model, {base}, not of {settings['model']}. Correct --model "
            "or, if the two are the same, base_model_name_or_path in its adapter_config.json."
        )
    if settings["track"] and not find_spec("wandb"):
        raise UsageError("--track needs Weights & Biases. Run: pip install wandb")


def normalize(settings: dict[str, Any], has_cuda: bool) -> dict[str, Any]:
    """The settings that have more than one spelling or were left to the machine, as they are saved."""
    model, name = settings["model"], re.sub(r"[^\w.-]", "_", (settings["env_id"] or "offline").split(":")[-1])
    new_folder = f"runs/{name}__{settings['seed']}__{datetime.now():%Y%m%d-%H%M%S-%f}"  # runs may start together
    return {
        "model": str(Path(model).resolve()) if Path(model).is_dir() else model,
        "env_id": settings["env_id"] and _absolute(settings["env_id"]),
        "stop": tuple(stop.replace("\\n", "\n") for stop in settings["stop"] if stop),
        "run_dir": settings["resume"] or settings["run_dir"] or ranks.join([new_folder])[0],
        "device": settings["device"].replace("auto", "cuda" if has_cuda else "cpu"),
    }


def check_resume(settings: dict[str, Any]) -> None:
    now = flags.to_json(settings)
    for name, value in _run_settings(settings).items() if settings["resume"] else ():
        if name not in FREE_ON_RESUME and now[name] != value:
            raise UsageError(f"This run has {flags.spelled(name)} {value}. Resume it without that flag.")


def _saved(args: Any) -> dict[str, Any]:
    """The settings of the run to resume, or of the adapter to start from."""
    if args.resume:
        return flags.from_json(type(args), _run_settings(vars(args)))
    if args.init_adapter:
        return flags.from_json(type(args), _adapter_settings(vars(args), vars(type(args)())))
    return {}


def _adapter_settings(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    file = Path(given["init_adapter"], "policy.json")
    if not file.exists():  # an adapter from elsewhere
        return {"model": _base_model(given["init_adapter"]) or defaults["model"]}
    saved: dict[str, Any] = _read(file)["args"]
    if unknown := [name for name in saved if name not in given]:
        raise UsageError(
            f"This adapter's policy depends on {flags.spelled(unknown[0])}, which this script does not have. Use the "
            f"script that trained it or, to do without that setting, take it out of {file}."
        )
    trained_on, unnamed = saved["env_id"], given["env_id"] == defaults["env_id"]
    if not (trained_on and given["env_id"]) or not (unnamed or _absolute(given["env_id"]) == trained_on):
        del saved["env_id"], saved["env_kwargs"]
    elif ":" in trained_on and unnamed:  # a downloaded adapter must not pick code to run
        raise UsageError(f"This adapter's environment is custom code. Name it with --env-id {trained_on}.")
    elif ":" in str(list(parse_kwargs(saved["env_kwargs"]).values())) and given["env_kwargs"] == "{}":
        raise UsageError(
            f"This adapter's environment settings may name code. Give --env-kwargs '{saved['env_kwargs']}'."
        )
    return saved


def _absolute(env_id: str) -> str:
    """So that a run resumes from any folder."""
    source, _, name = env_id.rpartition(":")
    return f"{Path(source).resolve()}:{name}" if source.endswith(".py") else env_id


def _base_model(adapter: str | Path) -> str | None:
    if not (file := Path(adapter, "adapter_config.json")).exists():
        raise UsageError(f"{adapter} holds no adapter. Give --init-adapter a run's adapter/ folder.")
    return _read(file).get("base_model_name_or_path")


def _run_settings(given: dict[str, Any]) -> dict[str, Any]:
    folder = Path(given["resume"])
    if not (folder / "checkpoint.pt").exists():
        raise UsageError(f"{folder / 'checkpoint.pt'} does not exist. Give --resume the folder of an earlier run.")
    saved = {name: value for name, value in _read(folder / "args.json").items() if name != "versions"}
    if not saved.keys() <= given.keys():
        raise UsageError(f"{folder} is another script's run. Start from its policy: --init-adapter {folder}/adapter.")
    return saved


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text("utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{file} is missing or damaged: {error}") from error
