"""Symbolic sizes compiled to Python, so that evaluating all of a plan's takes microseconds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from serrano_py.core.assumptions import Guard
from serrano_py.core.sizes import Atom, Dim, Size, Variable, quotient

Evaluator = Callable[[Sequence[int]], Any]


def evaluator(variables: Sequence[Size], dims: Iterable[Dim]) -> Evaluator:
    """A function from the variables' values to the list of the values of `dims`."""
    writer = _EvaluatorWriter(variables)
    return writer.function(f"[{', '.join(map(writer.expression, dims))}]")


def checker(variables: Sequence[Size], guards: Iterable[Guard]) -> Evaluator:
    """A function that says whether the variables' values pass all `guards`."""
    writer = _EvaluatorWriter(variables)
    tests = [f"{writer.expression(size)} {relation.value}" for size, relation in guards]
    return writer.function(f"all([{', '.join(tests)}])")


class _EvaluatorWriter:
    """Writes straight-line Python. Every name in it is made here, and none comes from a model."""

    def __init__(self, variables: Sequence[Size]) -> None:
        self.names: dict[Atom | None, str] = {v.atom: f"v{i}" for i, v in enumerate(variables)}
        self.lines = [f"[{', '.join(f'v{i}' for i in range(len(variables)))}] = v"]
        self.functions: dict[str, Any] = {}

    def expression(self, dim: Dim) -> str:
        if not isinstance(dim, Size):
            return str(dim)
        terms = [
            "*".join([str(factor), *map(self.atom, m)]).removeprefix("1*")
            for m, factor in dim.terms.items()
        ]
        return "+".join(terms) if len(terms) < 16 else f"sum([{', '.join(terms)}])"

    def atom(self, atom: Atom) -> str:
        if atom not in self.names:
            assert not isinstance(atom, Variable), f"{atom} is not among the segment's variables"
            arguments = [*map(self.expression, atom.arguments)]
            name = self.names[atom] = f"t{len(self.lines)}"
            if atom.function is quotient:  # the commonest, so it is spared a call
                a, b = arguments
                self.lines.append(f"{name} = ({a}) // b if (b := {b}) else 0")
            else:
                self.functions[f"f{name}"] = atom.function
                self.lines.append(f"{name} = f{name}({', '.join(arguments)})")
        return self.names[atom]

    def function(self, result: str) -> Evaluator:
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {result}"])
        exec(f"def evaluate(v):\n{body}", self.functions)
        evaluate: Evaluator = self.functions.pop("evaluate")
        return evaluate
