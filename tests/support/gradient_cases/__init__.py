"""The calls on which gradients are checked: each module here has a list called CASES."""

import importlib
import pkgutil

import numpy as np

import opkit as ok


def signed(*shape):
    """Stands for a float tensor away from 0, where several operators have a kink or a pole."""
    return lambda rng: rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)


def positive(*shape):
    return lambda rng: np.array(rng.uniform(0.5, 2, shape))


def between(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def mask(*shape):
    return lambda rng: rng.random(shape) < 0.5


def case(name, *args, **kwargs):
    return name, args, kwargs


def all_cases():
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [each for name in modules for each in importlib.import_module(name).CASES]


def overload(ops, name):
    packet, _, which = name.partition(".")
    return getattr(getattr(ops.aten, packet), which)


def call(system, name, args, kwargs):
    """The result. Several are joined into one, without integers and constants."""
    result = overload(system.ops, name)(*args, **kwargs)
    if not isinstance(result, tuple | list):
        return result
    definition = overload(ok.ops, name).definition
    constants = getattr(definition, "constant_results", ())
    result = [x for place, x in enumerate(result) if place not in constants]
    parts = [x.reshape(-1) for x in result if x is not None and "float" in str(x.dtype)]
    return system.ops.aten.cat(parts)


def built(args, make):
    """The arguments with each stand-in made into a tensor, and those that require a gradient."""
    rng, leaves = np.random.default_rng(0), []

    def build(value):
        if isinstance(value, list):
            return [build(item) for item in value]
        if isinstance(value, np.ndarray):  # a tensor that requires no gradient
            return make(value)
        if not callable(value):
            return value
        array = np.array(value(rng))
        if array.dtype.kind != "f":
            return make(array)
        leaves.append(make(array).requires_grad_())
        return leaves[-1]

    return build(list(args)), leaves
