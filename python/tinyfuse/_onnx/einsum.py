"""Einsum as transposes and matmuls, from left to right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .._core import Error
from .._graph import arithmetic, shapes
from .._graph.graph import Value

# A tensor, with a letter for each axis.
Term = tuple[Value, str]

_DOTS = "0123456789!#$%&*"  # letters for the axes that "..." stands for, from the last


def _spelled_out(letters: str, rank: int) -> str:
    count = max(rank - len(letters) + 3, 0)
    return letters.replace("...", _DOTS[:count][::-1])


def _arranged(term: Term, letters: Sequence[str]) -> Value:
    """Sums over the axes that `letters` lacks, and puts the others in its order."""
    x, own = term
    if summed := [axis for axis, letter in enumerate(own) if letter not in letters]:
        x = arithmetic.reduce("reduce_sum", x, summed, False)
    left = [letter for letter in own if letter in letters]
    return shapes.transpose(x, [left.index(letter) for letter in letters])


def _product(a: Term, b: Term, wanted: str) -> Term:
    batch = [each for each in a[1] if each in b[1] and each in wanted]
    inner = [each for each in a[1] if each in b[1] and each not in wanted]
    rows = [each for each in a[1] if each not in b[1] and each in wanted]
    columns = [each for each in b[1] if each not in a[1] and each in wanted]
    left, right = _arranged(a, batch + rows + inner), _arranged(b, batch + inner + columns)

    def as_matrices(x: Value, split: int) -> Value:
        sides = x.shape[len(batch) : split], x.shape[split:]
        return shapes.reshape(x, [*x.shape[: len(batch)], *map(shapes.count_of, sides)])

    first, second = len(batch + rows), len(batch + inner)
    product = as_matrices(left, first) @ as_matrices(right, second)
    shape = [*product.shape[:-2], *left.shape[len(batch) : first], *right.shape[second:]]
    return shapes.reshape(product, shape), "".join(batch + rows + columns)


def contract(equation: str, operands: Sequence[Value]) -> Value:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = [
        (x, _spelled_out(each, x.rank)) for x, each in zip(operands, given.split(","), strict=True)
    ]
    if any(len(own) != x.rank for x, own in terms):
        raise Error(f"the equation {equation} does not fit the ranks of its inputs")
    if any(len(set(own)) != len(own) for _, own in terms):
        raise Error("a letter twice in one input is not supported")
    counts = Counter("".join(own for _, own in terms))
    dots = "".join(letter for letter in reversed(_DOTS) if letter in counts)
    once = sorted(letter for letter, count in counts.items() if count == 1 and letter not in dots)
    result = result.replace("...", dots) if arrow else dots + "".join(once)
    term = terms[0]
    for k in range(1, len(terms)):
        term = _product(term, terms[k], result + "".join(own for _, own in terms[k + 1 :]))
    return _arranged(term, result)
