"""Build environments and play many at once: in this process, in workers, and under torchrun."""

from envs.pool.pool import Policy, Pool

__all__ = ["Policy", "Pool"]
