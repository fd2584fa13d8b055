"""The pasts of recent conversations, for a server whose clients send all their messages again."""

import serrano_py as sr
from serrano_py.generation import Generator

#: What a conversation costs besides its tokens, for the spare room that even a short one has.
OVERHEAD = 32


class PrefixCache:
    """Keeps idle generators of `capacity` tokens in all, and drops the least recently used."""

    def __init__(self, model: sr.Model, capacity: int) -> None:
        self.model, self.capacity = model, capacity
        self.kept: list[Generator] = []

    def find(self, ids: list[int]) -> tuple[Generator, int]:
        """A generator of the caller's own, and how many of `ids` it will not compute again."""

        def known(generator: Generator) -> int:
            # A generator may not have computed its last token, and always computes a prompt's.
            tokens = generator.tokens
            most = max(min(len(tokens), len(ids)) - 1, 0)
            return next((i for i in range(most) if tokens[i] != ids[i]), most)

        best = max(self.kept, key=known, default=None) or Generator(self.model)
        return best.copy(), known(best)

    def keep(self, generator: Generator) -> None:
        """It replaces the earlier turns of its conversation, which are a start of its own."""
        tokens = generator.tokens
        if cost(generator) > self.capacity:
            return
        self.kept = [each for each in self.kept if each.tokens != tokens[: len(each.tokens)]]
        self.kept.append(generator)
        excess = sum(map(cost, self.kept)) - self.capacity
        while excess > 0:
            excess -= cost(self.kept.pop(0))


def cost(generator: Generator) -> int:
    return len(generator.tokens) + OVERHEAD
