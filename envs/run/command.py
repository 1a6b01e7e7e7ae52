"""Run a command so that the terminal shows its own words: no library chatter, and no traceback for a user's error."""

import io
import logging
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from envs.errors import UsageError


@contextmanager
def command() -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.filterwarnings("ignore", module="torch|transformers|peft|bitsandbytes|gymnasium|huggingface_hub")
    for library in "transformers", "bitsandbytes", "huggingface_hub":
        logging.getLogger(library).setLevel(logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # logs hold text that some terminals cannot encode
    try:
        yield
    except UsageError as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error))):
            raise
        sys.exit(
            "error: Out of memory. Lower --micro-batch-tokens or --max-context-tokens, add --activation-checkpointing, "
            "or use --quantization nf4 or a smaller --model."
        )
    except KeyboardInterrupt as advice:
        print(f"Interrupted. {advice}".strip(), file=sys.stderr)
        sys.exit(130)
