"""What users can fix themselves: an error if the run cannot go on, a warning if it can."""

import sys

from tqdm import tqdm


class UsageError(Exception):
    """A bad setting, file or environment. The message is one line and says what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))  # quoted library errors often span lines


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)
