"""What `passes.quantize_weights` costs SmolLM2-135M in accuracy, and saves it in bytes.

    python benchmarks/quantization.py

It needs PyTorch and transformers, and fetches the model from Hugging Face. The text is the start
of the chapter "Execution model" of Python's reference, which comes with Python.
"""

from pydoc_data.topics import topics

import numpy as np
import torch
from timing import markdown_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from opkit import graph

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits[0].log_softmax(-1)


def megabytes(g):
    constants = (node.attributes["value"] for node in g.nodes if node.op_name == "ConstGen")
    return sum(each.tensor.descriptor.nbytes for each in constants) / 1e6


def main():
    text = " ".join(topics["execmodel"].split())
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, : TOKENS + 1]
    g = graph.from_torch(torch.export.export(Logits().eval(), (ids[:, :-1],)))
    rows, exact = [], None
    for bits in (32, 8, 4):
        small = g if bits == 32 else graph.passes.quantize_weights(g, bits)
        found = graph.compile(small)({"ids": ids[:, :-1].numpy()})[0].numpy()
        exact = found if exact is None else exact
        perplexity = np.exp(-found[np.arange(TOKENS), ids[0, 1:].numpy()].mean())
        same = (found.argmax(-1) == exact.argmax(-1)).mean()
        divergence = (np.exp(exact) * (exact - found)).sum(-1).mean()
        rows.append(
            [
                str(bits),
                f"{megabytes(small):.0f}",
                f"{perplexity:.2f}",
                f"{same:.1%}",
                f"{divergence:.4f}",
            ]
        )
    print(
        markdown_table(["Bits", "MB", "Perplexity", "Same likeliest token", "KL divergence"], rows)
    )


if __name__ == "__main__":
    main()
