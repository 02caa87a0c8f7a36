"""`graph.from_torch` beside `torch.export`: `python benchmarks/export.py [MODEL]`.

MODEL is a causal language model, by its name on Hugging Face or its folder. Times are CPU seconds.
"""

import sys
import time

import numpy as np
import torch
from timing import markdown_table
from transformers import AutoModelForCausalLM

from opkit import graph


def timed(function, *args, **kwargs):
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.config.use_cache = False
    example, ids = torch.randint(1000, (1, 8)), torch.randint(1000, (1, 13))
    shapes = [{1: torch.export.Dim("seq", max=2048)}]
    program, exporting = timed(torch.export.export, model, (example,), dynamic_shapes=shapes)
    g, importing = timed(graph.from_torch, program)
    _, inferring = timed(graph.infer, g)
    with torch.no_grad():
        wanted = model(ids).logits.numpy()
    error = np.abs(graph.run(g, {"input_ids": ids})[0].numpy() - wanted).max()
    times = {"torch.export": exporting, "graph.from_torch": importing, "graph.infer": inferring}
    rows = [(step, f"{t:.2f}", f"{t / exporting:.2f}") for step, t in times.items()]
    print(markdown_table((name, "CPU seconds", "Over export's"), rows))
    print(f"\n{len(g.nodes):,} nodes. At another length, the logits differ by at most {error:.1e}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
