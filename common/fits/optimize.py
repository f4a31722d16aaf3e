"""Minimizes a convex loss whose value and derivatives are sums over the sites."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..regression.families import Derivatives, Floats
from .method import Summing

Objective = Callable[[Floats], Summing[Derivatives]]

MAX_HALVINGS = 60
MAX_ITERATIONS = 2000
MEMORY = 50  # The number of past steps from which L-BFGS estimates the curvature.


class Minimum(NamedTuple):
    """The result of a minimization."""

    point: Floats
    derivatives: Derivatives
    # Which parameters were still moving when the loss had flattened out, towards infinity.
    is_infinite: NDArray[np.bool_]

    @property
    def is_finite(self) -> bool:
        """Whether the fit has found a true minimum, with no parameter growing without bound."""
        return not self.is_infinite.any()


def line_search(
    objective: Objective, point: Floats, loss: float, direction: Floats
) -> Summing[tuple[Floats, Derivatives]]:
    """Step from `point`, halving the step until the loss has not risen by more than rounding."""
    for _ in range(MAX_HALVINGS):
        candidate = point + direction
        derivatives = yield from objective(candidate)
        if derivatives.loss <= loss + 1e-9 * (1 + abs(loss)):
            break
        direction = direction / 2
    return candidate, derivatives


def minimize_by_gradients(
    objective: Objective, point: Floats, precondition: Callable[[Floats], Floats], tolerance: float
) -> Summing[Minimum]:
    """Minimize a convex loss with the L-BFGS optimizer, which needs no second derivatives.

    `precondition` multiplies a vector by a rough inverse of the Hessian (the matrix of second
    derivatives). The search ends once the dot product of the gradient with `precondition(gradient)`
    is below `tolerance`. See Nocedal and Wright, "Numerical Optimization", section 7.2.
    """
    current = yield from objective(point)
    history = deque[tuple[Floats, Floats]](maxlen=MEMORY)
    nearly_there = None
    for _ in range(MAX_ITERATIONS):
        remaining = current.gradient @ precondition(current.gradient)
        if nearly_there is None and remaining < 1e7 * tolerance:
            nearly_there = point
        if nearly_there is not None and remaining < tolerance:
            break
        direction = -_inverse_hessian_times(current.gradient, history, precondition)
        reached, derivatives = yield from line_search(objective, point, current.loss, direction)
        step, change = reached - point, derivatives.gradient - current.gradient
        point, current = reached, derivatives
        if step @ change <= 0:  # For a convex loss, only rounding is left.
            break
        history.append((step, change))
    if nearly_there is None:
        return Minimum(point, current, is_infinite=np.ones(len(point), bool))
    return Minimum(point, current, is_infinite=abs(point - nearly_there) > 0.1)


def _inverse_hessian_times(
    vector: Floats,
    history: Sequence[tuple[Floats, Floats]],
    precondition: Callable[[Floats], Floats],
) -> Floats:
    """Multiply a vector by the L-BFGS optimizer's estimate of the inverse Hessian.

    The Hessian is the loss's matrix of second derivatives. It is estimated from `history`, which
    holds each recent step and the change in the gradient that it caused. The algorithm is known as
    the two-loop recursion.
    """
    shares = []
    for step, change in reversed(history):
        shares.append(step @ vector / (step @ change))
        vector = vector - shares[-1] * change
    vector = precondition(vector)
    if history:
        step, change = history[-1]
        vector = vector * (step @ change) / (change @ precondition(change))
    for (step, change), share in zip(history, reversed(shares), strict=True):
        vector = vector + (share - change @ vector / (step @ change)) * step
    return vector
