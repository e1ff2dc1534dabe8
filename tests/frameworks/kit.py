"""What a framework supplies, as the module `kit_<name>.py`, to have the one suite run on it.

Data is `(x, y)` in NumPy: `x` is float32 of shape [rows, 16], and `y` fits the loss.

    LOSSES                    {name: kind} for each loss that the task takes by name. The kinds:
                              "classes" (3 outputs, y int64 in 0..2), "binary" (1 output, y float32
                              [rows, 1] of 0 and 1) and "values" (1 output, y float32 [rows, 1])
    SECOND_DEVICE             its stand-in device
    linear(train, val=None)   a task of `x @ w + b` with 3 logits and mean cross-entropy, at zero
    coefficients(task)        a linear task's `(w, b)` in NumPy, of shapes [16, 3] and [3]
    layered(loss, train, val) a task whose tiny model reads x as a 4 x 4 image, with convolution,
                              max and mean pooling, softmax, the common activations (clipped ones
                              too) and sum, product, max and mean merges. No dropout. The suite
                              copies weights between two of these, so they may start anywhere
    noisy(train, val)         a task for 3 classes with dropout and batch normalization
    wrong_backward(train)     `(task, text)`: a model for 3 classes, with a wrong backward pass in
                              a middle layer, and what the error must hold to name that layer

Tasks come back on the CPU; the suite moves them with `to`.
"""

import importlib
import importlib.util

from fl_client.devices import FRAMEWORKS, devices_of

INSTALLED = [name for name, library in FRAMEWORKS.items() if importlib.util.find_spec(library)]


def load(framework):
    return importlib.import_module(f"tests.frameworks.kit_{framework}")


def real_devices(framework):
    offer = devices_of(framework).offer
    cards = [f"cuda:{index}" for index in range(len(offer("cuda").cards))]
    return ["cpu", *cards, *["mps"] * len(offer("mps").cards)]
