"""Small tasks that need no framework, for tests of everything around training."""

import time
import zlib

import numpy as np

from fl_client import ArrayTask, Mean


def rows_of(name, count=20, width=4):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    x = rng.normal(rng.normal(size=width), 1, (count, width))
    return x, x @ np.arange(width) + rng.normal(0, 0.1, count)


class Line(ArrayTask):
    """Least squares by gradient descent, with momentum that the site keeps for itself."""

    def __init__(self, name, rows=20, width=4, momentum=0.0, seconds=0.0):
        super().__init__({"w": np.zeros(width)})
        self.x, self.y = rows_of(name, rows, width)
        self.momentum, self.seconds = momentum, seconds

    def train(self, round):
        time.sleep(self.seconds)
        step = self.x.T @ (self.x @ self.weights["w"] - self.y) / len(self.y)
        if self.momentum:
            step = self.state["step"] = step + self.momentum * self.state.get("step", 0)
        self.weights["w"] -= round.lr * step
        return len(self.y)

    def evaluate(self, round):
        return {"loss": Mean(((self.x @ self.weights["w"] - self.y) ** 2).sum(), len(self.y))}


def line(context, **options):
    return Line(context.name, **options)


class Adder(ArrayTask):
    """Adds `amount` to every weight, and notes each round that it trains in `trained.txt`."""

    def __init__(self, context, size=10, amount=1.0, examples=1, seconds=0.0, gate=None):
        super().__init__({"a": np.zeros(size, np.float32), "z": np.zeros(3, np.float32)})
        self.root, self.amount, self.examples = context.root, float(amount), examples
        self.seconds, self.gate = seconds, gate

    def train(self, round):
        with (self.root / "trained.txt").open("a") as notes:
            print(round.number, file=notes)
        while round.number == self.gate and not (self.root / "go").exists():
            time.sleep(0.02)
        time.sleep(self.seconds)
        for array in self.weights.values():
            array += self.amount
        return self.examples


adder = Adder


def raiser(context):
    class Raiser(Adder):
        def train(self, round):
            raise KeyError("patient Alice")

    return Raiser(context)


def glutton(context):
    class Glutton(Adder):
        def train(self, round):
            np.empty(1 if (self.root / "go").exists() else 2**60, np.uint8)
            return super().train(round)

    return Glutton(context)
