"""Chat templates: how a conversation, with its tools and calls, becomes one model's tokens."""
