"""Export the ExecuTorch program that the course reads: is a point inside the unit circle?

    python examples/export_circle.py opkit/course/circle.pte

It needs PyTorch and ExecuTorch. The weights are set by a formula, so each export gives the same.
"""

import math
import sys
from pathlib import Path

import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch import nn

DIRECTIONS, MOST_POINTS = 8, 64

# A custom operator. The file will hold only its name, so export needs just its shape rule.
library = torch.library.Library("circle", "DEF")
library.define("squareplus(Tensor self) -> Tensor")
library.define("squareplus.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)")
library.impl("squareplus", torch.empty_like, "Meta")


class Circle(nn.Module):
    """The positive parts of a point's projections add up to about its distance from 0."""

    def __init__(self, activation):
        super().__init__()
        self.activation = activation
        self.project, self.total = nn.Linear(2, DIRECTIONS), nn.Linear(DIRECTIONS, 1)
        angles = torch.arange(DIRECTIONS, dtype=torch.float64) * 2 * math.pi / DIRECTIONS
        with torch.no_grad():
            directions = torch.stack([angles.cos(), angles.sin()], 1)
            self.project.weight.copy_(8 * directions.round(decimals=6))
            self.project.bias.zero_()
            self.total.weight.fill_(-math.pi / DIRECTIONS)
            self.total.bias.fill_(8)

    def forward(self, points):
        return self.total(self.activation(self.project(points))).sigmoid()


def export() -> bytes:
    activations = {"forward": torch.relu, "smooth": torch.ops.circle.squareplus.default}
    dynamic = [{0: torch.export.Dim("points", max=MOST_POINTS)}]
    methods = {
        name: torch.export.export(Circle(each), (torch.zeros(4, 2),), dynamic_shapes=dynamic)
        for name, each in activations.items()
    }
    config = EdgeCompileConfig(_check_ir_validity=False)  # which would refuse a custom operator
    return to_edge(methods, compile_config=config).to_executorch().buffer


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(export())
