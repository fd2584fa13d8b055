"""A prefix cache: the KV caches of recent conversations, whose clients resend every message."""

from collections.abc import Hashable

import serrano_py as sr
from serrano_py.generation import Generator

#: What a conversation costs besides its tokens, for the spare room that even a short one has.
OVERHEAD = 32


class PrefixCache:
    """Keeps idle generators of `capacity` tokens in all, and drops the least recently used.

    Each belongs to a `client`, and serves no other: how much of a prompt was cached, or how soon
    its answer came, would let one client guess another's text, token by token.
    """

    def __init__(self, model: sr.Model, capacity: int) -> None:
        self.model, self.capacity = model, capacity
        self.kept: list[tuple[Hashable, Generator]] = []

    def find(self, ids: list[int], client: Hashable = None) -> tuple[Generator, int]:
        """A generator for the caller alone, and how many of `ids` it has. Any thread may ask."""
        found = [(each, each.cached(ids)) for owner, each in self.kept[:] if owner == client]
        best, count = max(found, key=lambda pair: pair[1], default=(None, 0))
        return best.copy() if count else Generator(self.model), count

    def keep(self, generator: Generator, client: Hashable = None) -> None:
        """It replaces the earlier turns of its conversation, which are a start of its own."""
        tokens = generator.tokens
        if cost(generator) > self.capacity:
            return
        self.kept = [
            (owner, each)
            for owner, each in self.kept
            if owner != client or each.tokens != tokens[: len(each.tokens)]
        ]
        self.kept.append((client, generator))
        excess = sum(cost(each) for _, each in self.kept) - self.capacity
        while excess > 0:
            excess -= cost(self.kept.pop(0)[1])


def cost(generator: Generator) -> int:
    return len(generator.tokens) + OVERHEAD
