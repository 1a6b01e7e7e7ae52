"""Classic RLHF as a one-turn task: continue the opening of a review so that a classifier finds the whole positive.

ppo-multiturn --env-id examples/sentiment.py:reviews --model distilbert/distilgpt2 --quantization none \\
    --max-new-tokens 16 --num-envs 32 --num-steps 1 --total-timesteps 800 \\
    --learning-rate 5e-4 --kl-coef 0.03
"""

from functools import cache
from pathlib import Path
from typing import Any

import transformers

from envs import Prompts


@cache  # one classifier serves every environment in the process
def classifier() -> Any:
    return transformers.pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def positive_probability(prompt: str, reply: str) -> float:
    scores = classifier()(prompt + reply, top_k=None, truncation=True)
    return float(next(score["score"] for score in scores if score["label"] == "POSITIVE"))


def reviews() -> Prompts:
    openings = Path(__file__).with_name("review_openings.txt")
    return Prompts(openings, positive_probability, continue_text=True, success_at=0.5)
