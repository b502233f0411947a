"""The two ways in which a pattern gives up."""

from typing import TypeVar

from torch.fx import Node

T = TypeVar("T")


class NoMatch(Exception):
    """The graph here is something else altogether, which is not worth telling the user."""


class Refusal(Exception):
    """A near miss. The user reads these words in the report."""

    def __init__(self, reason: str, advice: str = "", at: Node | None = None) -> None:
        super().__init__(reason)
        self.reason, self.advice, self.at = reason, advice, at


class Limit(Refusal):
    """The match is proven, but no kernel of ours can run it. Inductor's own patterns are then free to take it."""


class UnknownArgument(Refusal, NotImplementedError):
    """An op's argument is set, and a join, a packer or a gradient does not know what it means."""

    def __init__(self, op: str, name: str) -> None:
        super().__init__(f"{op}: `{name}` is set, which this step does not support")


def expect(value: T | None) -> T:
    """Passes on a value that the pattern cannot do without."""
    if value is None or value is False:
        raise NoMatch
    return value


def require(condition: bool, reason: str, advice: str = "", at: Node | None = None) -> None:
    if not condition:
        raise Refusal(reason, advice, at)


def require_within_limits(condition: bool, reason: str) -> None:
    if not condition:
        raise Limit(reason)
