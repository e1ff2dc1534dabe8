"""What happens to each gradient of a round, between the backward pass and the optimizer."""

import numpy as np

from fl_shared.transforms import Chain, Step
from fl_shared.vector import Vector


class GradientPath:
    """SCAFFOLD's correction first, so that a clip after it leaves the optimum where it is."""

    def __init__(
        self,
        chain: Chain,
        start: Vector,
        correction: Vector | None,
        number: int,
        rng: np.random.Generator,
    ) -> None:
        self.chain, self.start, self.correction = chain, start, correction
        self.number, self.rng = number, rng
        self.state = chain.init(start)
        self.steps = 0

    def __call__(self, gradients: Vector, weights: Vector) -> Vector:
        self.steps += 1
        if self.correction:
            shared = gradients.select(name for name in gradients if name in self.correction)
            gradients = Vector({**gradients, **(shared + self.correction).cast_like(shared)})
        step = Step(weights=weights, start=self.start, round=self.number, rng=self.rng)
        gradients, self.state = self.chain.apply(gradients, self.state, step)
        return gradients
