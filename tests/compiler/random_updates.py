"""Random programs that assign to three square matrices, in loops and branches too.

A program is a list of statements. Each changes the list of matrices, and may add to the values that
are `kept`, which therefore have to outlive all later updates. On NumPy arrays the loops and the
branches are Python's own.
"""

import random

import numpy as np

from serrano_py import functions as F

s_ = np.s_
#: The windows in each family have one shape, and most of them overlap.
WINDOWS = [
    [s_[:], s_[::-1], s_[:, ::-1]],
    [s_[1:], s_[:-1], s_[:0:-1]],
    [s_[1:, :-1], s_[:-1, 1:], s_[1:, 1:]],
    [s_[::2], s_[1::2]],
    [s_[:, ::2], s_[:, 1::2]],
    [s_[0], s_[1], s_[:, 0], s_[-1], s_[:, 2], "row", "column"],
    [s_[:2], s_[1:3], s_[[2, 0]], s_[[1, 1]], "rows"],
    [s_[0, 0], s_[1, 0], s_[-1, 2], "element"],
]
VALUES = [
    lambda x, y, m: x,
    lambda x, y, m: x,
    lambda x, y, m: x / 2 + y / 3,
    lambda x, y, m: np.tanh(x) - y / 2,
    lambda x, y, m: x * np.cos(m[1, 1]),
    lambda x, y, m: x - m.mean(),
    lambda x, y, m: np.sin(m[0, 1]),
    lambda x, y, m: x - y.mean(-1, keepdims=True) if x.ndim else y,
    lambda x, y, m: (np.roll(x, 1, 0) + y) / 2 if x.ndim else y,
    lambda x, y, m: np.concatenate([x[1:], y[:1] / 2]) if x.ndim else y,
    lambda x, y, m: x @ m[: x.shape[-1], : x.shape[-1]] / m.shape[0] + y / 2 if x.ndim else y,
]


def at(window, i):
    """The index for `window`, which may depend on the iteration."""
    if not isinstance(window, str):
        return window
    i = i % 4
    rows = np.array([1, 0]) + i
    return {"row": i, "column": s_[:, i], "rows": rows, "element": (i, 3 - i)}[window]


def copies(matrices):
    return [x.copy() for x in matrices]


class Program:
    def __init__(self, seed, has_while_loops):
        self.rng = random.Random(seed)
        self.kinds = [self.assign] * 5 + [self.add, self.replace, self.permute, self.keep]
        self.nesting = [self.scan, self.scan, self.branch, *[self.while_loop] * has_while_loops]
        self.run = self.block(0)

    def __call__(self, a, b, c, i):
        matrices, kept = [a * 1.5, b.copy(), c + a], []
        self.run(matrices, kept, i)
        return [*matrices, *kept]

    def block(self, depth):
        kinds = self.kinds + self.nesting * (2 - depth)
        statements = [self.rng.choice(kinds)(depth) for _ in range(self.rng.randint(2, 5 - depth))]

        def run(matrices, kept, i):
            for statement in statements:
                statement(matrices, kept, i)

        return run

    def value(self, family):
        formula, windows = self.rng.choice(VALUES), self.rng.choices(family, k=2)
        (x, y, m), is_transposed = self.rng.choices(range(3), k=3), self.rng.random() < 0.2

        def value(matrices, i):
            first = matrices[x].T if is_transposed else matrices[x]
            return formula(first[at(windows[0], i)], matrices[y][at(windows[1], i)], matrices[m])

        return value

    def assign(self, depth, adds=False):
        family, target = self.rng.choice(WINDOWS), self.rng.randrange(3)
        window, value = self.rng.choice(family), self.value(family)

        def run(matrices, kept, i):
            if adds:
                matrices[target][at(window, i)] += value(matrices, i) / 2
            else:
                matrices[target][at(window, i)] = value(matrices, i).copy()

        return run

    def add(self, depth):
        return self.assign(depth, adds=True)

    def replace(self, depth):
        target, value = self.rng.randrange(3), self.value(WINDOWS[0])

        def run(matrices, kept, i):
            new = value(matrices, i)
            matrices[target] = new.copy() if new.ndim else np.full_like(matrices[target], 0.5)

        return run

    def permute(self, depth):
        order, transposed = self.rng.choices(range(3), k=3), self.rng.randrange(5)

        def run(matrices, kept, i):
            matrices[:] = copies(matrices[k].T if k == transposed else matrices[k] for k in order)

        return run

    def keep(self, depth):
        value = self.value(self.rng.choice(WINDOWS))
        return lambda matrices, kept, i: kept.append(value(matrices, i).copy())

    def iteration(self, depth):
        """Which matrices a loop carries, and its body, which only reads the others."""
        carried, block = self.rng.sample(range(3), self.rng.randint(1, 3)), self.block(depth + 1)

        def iterate(matrices, carry, i):
            own, rows = copies(matrices), []
            place(own, carried, carry)
            block(own, rows, i)
            return [own[k] for k in carried], tuple(rows)

        return carried, iterate

    def scan(self, depth):
        (carried, iterate), steps = self.iteration(depth), np.arange(self.rng.randint(1, 3))

        def run(matrices, kept, i):
            carry = copies(matrices[k] for k in carried)
            if type(carry[0]) is np.ndarray:
                rows = []
                for step in steps:
                    carry, row = iterate(matrices, carry, i + step)
                    rows.append(row)
                kept += map(np.stack, zip(*rows, strict=True))
            else:
                carry, stacked = F.scan(
                    lambda c, step: iterate(matrices, c, i + step), carry, steps
                )
                kept += stacked
            place(matrices, carried, carry)

        return run

    def while_loop(self, depth):
        (carried, iterate), count = self.iteration(depth), self.rng.randint(0, 3)

        def run(matrices, kept, i):
            def body(state):
                return state[0] + 1, iterate(matrices, state[1], state[0])[0]

            state = i, copies(matrices[k] for k in carried)
            if type(matrices[0]) is np.ndarray:
                for _ in range(count):
                    state = body(state)
            else:
                state = F.while_loop(lambda state: state[0] < i + count, body, state)
            place(matrices, carried, state[1])

        return run

    def branch(self, depth):
        carried, iterate = self.iteration(depth)
        other = self.rng.choice([self.block(2), lambda *_: None])

        def run(matrices, kept, i):
            def taken():
                return iterate(matrices, [matrices[k] for k in carried], i)[0]

            def otherwise():
                other(own := copies(matrices), [], i)
                return [own[k] for k in carried]

            if type(matrices[0]) is np.ndarray:
                place(matrices, carried, taken() if i % 2 == 0 else otherwise())
            else:
                place(matrices, carried, F.cond(i % 2 == 0, taken, otherwise))

        return run


def place(matrices, positions, values):
    for position, x in zip(positions, copies(values), strict=True):
        matrices[position] = x
