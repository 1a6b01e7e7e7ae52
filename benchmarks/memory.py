"""Whether memory grows with the batch, the vocabulary or the length of a run. docs/performance.md gives the method.

python benchmarks/memory.py
"""

import tempfile
from pathlib import Path

import transformers
import tyro

from speed import measure

SETTINGS = {  # name: (vocabulary, turns in a batch, --micro-batch-tokens)
    "the baseline": (49_152, 64, 320),
    "16 times the batch": (49_152, 1024, 320),
    "64 times the batch": (49_152, 4096, 320),
    "5 times the vocabulary": (262_144, 64, 320),
    "16 times the batch, 5 times the vocabulary": (262_144, 1024, 320),
    "16 times the batch, 4 times the token budget": (49_152, 1024, 1280),
}


def main(tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct", iterations: int = 200) -> None:
    """The model is a small random Llama, so that its activations do not hide a leak."""
    print("| setting | iteration | peak MB so far |\n| --- | --- | --- |")
    for number, (name, (vocabulary, turns, tokens)) in enumerate(SETTINGS.items()):
        with tempfile.TemporaryDirectory() as folder:
            config = transformers.LlamaConfig(
                vocab_size=vocabulary, hidden_size=64, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
            )
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
            request = {"model": folder, "workload": "blackjack", "action_mode": "generate", "episodes": turns // 2}
            request |= {"iterations": 5 if number else iterations, "micro_batch_tokens": tokens}
            laps = measure("cleanturn", request, Path())
        for lap in sorted({5, max(5, len(laps) // 4), max(5, len(laps) // 2), len(laps)}):
            print(f"| {name} | {lap} | {laps[lap - 1]['MB']:.0f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
