"""Finding the keys that attention's masks hide, without computing their scores.

A key is hidden if the masks add -inf to its score, or one of the huge numbers that exporters write
for that. Beside any key that is not hidden its weight is then exactly 0, and leaving it out changes
no other weight. That takes for granted only that scores, once scaled, are within 1e29 of 0.

The *mask function* is derived from the softmax's own formula, in two steps. First, the formula must
be 0 wherever exp(logit - row maximum) is. Then the logit, with its score set to 0, is what the
masks add, and that is compared with a threshold.
"""

from __future__ import annotations

from serrano_py.scalar.expression import (
    ROW_REDUCTIONS,
    Scalar,
    argument,
    constant,
    ordered,
    rewrite,
)

#: Floats of this size are 1e30 apart.
_HIDING = -1e37
#: Primitives whose result moves no further than their arguments do.
_SHIFTS = ("add", "subtract", "maximum", "cast", "where")


def visibility(weights: Scalar) -> Scalar | None:
    """Whether a key is not hidden, as a formula of the masks; None if `weights` can hide none."""
    reductions = [part for part in ordered([weights]) if part.primitive in ROW_REDUCTIONS]
    tops = [part for part in reductions if part.primitive == "row_max"]
    if len(tops) != 1:
        return None
    totals = [part.args[0] for part in reductions if part.primitive == "row_sum"]
    if len(totals) + 1 < len(reductions) or not {weights, *totals} <= _vanishing(weights, tops[0]):
        return None
    added = _without_scores(tops[0].args[0], argument(0, weights.dtype))
    return None if added is None or added.primitive == "constant" else ~(added <= _HIDING)


def _vanishing(weights: Scalar, top: Scalar) -> set[Scalar]:
    """The parts of `weights` that are 0 at a key whose logit is far below the `top` one."""
    found: set[Scalar] = set()
    for part in ordered([weights]):
        inside = [arg in found for arg in part.args]
        match part.primitive:
            case "exp" | "fast_exp":
                vanishes = _is_distance_below(part.args[0], top)
            case "constant":
                vanishes = part.detail == 0
            case "multiply" | "cast":
                vanishes = any(inside)
            case "divide":
                vanishes = inside[0]
            case "where":
                vanishes = all(inside[1:])
            case _:
                vanishes = False
        if vanishes:
            found.add(part)
    return found


def _is_distance_below(x: Scalar, top: Scalar) -> bool:
    if x.primitive != "subtract" or x.args[0] is not top.args[0]:
        return False
    shift = x.args[1]
    is_guarded = shift.primitive == "where" and shift.args[0] is (top == -float("inf"))
    return (shift.args[2] if is_guarded else shift) is top


def _without_scores(logit: Scalar, scores: Scalar) -> Scalar | None:
    """`logit` for a score of 0, if no other score could move it much from there."""
    scaled, moved = {scores}, {scores}
    for part in ordered([logit]):
        own = [arg in moved for arg in part.args]
        if not any(own):
            continue
        is_factor = part.primitive == "multiply" or (part.primitive == "divide" and not own[1])
        if (is_factor or part.primitive == "tanh") and moved.intersection(part.args) <= scaled:
            scaled.add(part)
        elif is_factor:
            if all(arg.primitive != "constant" for arg in part.args):
                return None
        elif part.primitive not in _SHIFTS or (part.primitive == "where" and own[0]):
            return None
        moved.add(part)
    zero = constant(0, scores.dtype)
    return (
        zero if logit in scaled else rewrite([logit], lambda x, _: zero if x in scaled else None)[0]
    )
