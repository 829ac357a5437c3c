"""Errors that end a command with a message rather than a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from faceshards.errors import UserError, describe_error

__all__ = ["RankLostError", "StoppedBySignal", "UserError", "describe_error"]


class StoppedBySignal(Exception):
    """A signal asked training to stop, and a checkpoint was saved."""


class RankLostError(Exception):
    """Another rank exited or timed out."""

    @classmethod
    @contextmanager
    def wrap_runtime_errors(cls) -> Iterator[None]:
        """Convert a collective's RuntimeError, which is how gloo reports a dead peer, to this exception."""
        try:
            yield
        except RuntimeError as error:
            raise cls(
                f"lost contact with another rank ({describe_error(error)}); "
                "see that rank's output, then run the same command to resume"
            ) from error
