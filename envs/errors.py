"""What users can fix themselves: an error if the run cannot go on, a warning if it can."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


class UsageError(Exception):
    """A bad setting, file or environment. The message is one line and says what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))  # quoted library errors often span lines


class EnvironmentFailure(UsageError):
    """An environment raised, exited or hung. The message holds its traceback."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)


@contextmanager
def loading(model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        advice = "Give --model the Hugging Face name or the folder of a causal or encoder-decoder language model."
        raise UsageError(f"Cannot load {model}: {''.join(str(error).splitlines()[:1])} {advice}") from error


@contextmanager
def opening(adapter: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can raise almost anything
        cause = " ".join(str(error).splitlines()[:2])[:300]
        raise UsageError(f"The adapter {adapter} is damaged, or is of another base model: {cause}") from error


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)
