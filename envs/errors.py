"""The error that users can fix themselves."""


class UsageError(Exception):
    """A bad setting, file or environment. The message is one line and says what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))  # quoted library errors often span lines
