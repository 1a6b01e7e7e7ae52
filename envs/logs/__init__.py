"""Read episode logs in any shape, and record new ones."""

from envs.logs.log import SUFFIXES, Log, is_trained, read_log

__all__ = ["SUFFIXES", "Log", "is_trained", "read_log"]
