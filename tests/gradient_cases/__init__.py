"""The calls on which gradients are checked: each module here has a list called CASES."""

import importlib
import pkgutil

import numpy as np


def signed(*shape):
    """Stands for a float tensor away from 0, where several operators have a kink or a pole."""
    return lambda rng: rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)


def positive(*shape):
    return lambda rng: np.array(rng.uniform(0.5, 2, shape))


def mask(*shape):
    return lambda rng: rng.random(shape) < 0.5


def case(name, *args, **kwargs):
    return name, args, kwargs


def all_cases():
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [each for name in modules for each in importlib.import_module(name).CASES]
