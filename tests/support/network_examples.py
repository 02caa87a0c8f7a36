"""Examples for check_op, for the network operators whose arguments it cannot guess."""

import numpy as np

RNG = np.random.default_rng(0)


def f(*shape):
    return RNG.uniform(0.1, 0.9, shape).astype("float32")


def resizing(name, rank, *corners):
    small, large = [2, 3, *[2] * rank], [3, 5, 4][:rank]
    return {
        name: [(f(*small), None, *corners, [1.5] * rank)],
        f"{name}_backward": [(f(2, 3, *large), large, small, *corners)],
    }


CLASSES = np.array([2, 0, 1, 2])
TRAINING = f(2, 3, 4), f(3), f(3), f(3), f(3), True, 0.1, 1e-5
EXAMPLES = {
    "batch_norm": [(*TRAINING, False)],
    "native_batch_norm": [TRAINING],
    "addmv": [(f(2), f(2, 3), f(3))],
    "binary_cross_entropy": [(f(2, 3), f(2, 3))],
    "conv_transpose1d": [(f(2, 3, 4), f(3, 5, 2))],
    "einsum": [("ij,jk->ki", [f(2, 3), f(3, 4)])],
    "grid_sampler": [(f(2, 3, 4, 6), f(2, 5, 7, 2), 0, 0, False)],
    "grid_sampler_3d": [(f(1, 2, 4, 2, 2), f(1, 2, 2, 2, 3), 0, 0, False)],
    "instance_norm": [(f(2, 3, 4), f(3), f(3), None, None, True, 0.1, 1e-5, False)],
    "mv": [(f(2, 3), f(3))],
    "nll_loss": [(f(4, 3), CLASSES)],
    "nll_loss_nd": [(f(2, 3, 2), CLASSES.reshape(2, 2))],
    "one_hot": [(CLASSES, 5)],
    "prelu": [(f(2, 3), f(3))],
    "tensordot": [(f(2, 3), f(3, 4), [1], [0])],
    **resizing("upsample_nearest1d", 1),
    **resizing("upsample_nearest3d", 3),
    **resizing("_upsample_nearest_exact1d", 1),
    **resizing("_upsample_nearest_exact2d", 2),
    **resizing("_upsample_nearest_exact3d", 3),
    **resizing("upsample_linear1d", 1, False),
    **resizing("upsample_trilinear3d", 3, False),
    **resizing("upsample_bicubic2d", 2, False),
    **resizing("_upsample_bicubic2d_aa", 2, False),
}
