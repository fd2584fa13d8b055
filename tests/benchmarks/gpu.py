"""Race the CUDA back end against eager PyTorch on one device, on networks with random weights.

The aims, as shares of PyTorch's time, are 0.3 for an elementwise chain, at 80% of the device's
bandwidth, and for a BERT-sized encoder 0.5 at batch 1 and 1.0 at batch 32.
"""

import argparse

import numpy as np
import torch
from torch.nn import functional

import serrano_py as sr
from tests.backends.cuda.networks import encoder, text
from tests.benchmarks import report
from tests.benchmarks.runtimes import OURS
from tests.benchmarks.timing import Probe, Result, against_limit, race

PYTORCH = "PyTorch"
LAYERS, WIDTH, HEADS, WORDS, LENGTH = 12, 768, 12, 30_522, 128


def finished(call, device):
    """Our calls return when the device is done, so PyTorch's wait for that too."""

    def waiting():
        result = call()
        getattr(torch, device).synchronize()
        return result

    return waiting


def contenders(model, feeds, theirs, device):
    """Both read PyTorch's tensors in place, and leave their results on the device."""
    calls = {OURS: lambda: model.run(feeds)["y"], PYTORCH: finished(theirs, device)}
    ours = torch.from_dlpack(calls[OURS]())
    torch.testing.assert_close(ours, calls[PYTORCH](), rtol=1e-3, atol=1e-3)
    return calls


def chain(x, library):
    return library.sqrt(1 + x * x) - library.exp(-abs(x)) * library.tanh(2 * x)


def elementwise(device, size):
    graph = sr.Graph()
    graph.output("y", chain(graph.input("x", ("n",)), np))
    x, y = torch.randn(size, device=device), torch.empty(size, device=device)
    calls = contenders(sr.Model(graph), {"x": x}, lambda: chain(x, torch), device)
    copy = Probe("a copy's bandwidth", finished(lambda: y.copy_(x), device), 2 * x.nbytes)
    return against_limit(f"Ten elementwise operators, {size >> 20}M", calls, copy, 2 * x.nbytes)


def eager_encoder(weights, ids, mask):
    def linear(name, x):
        w, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return functional.linear(x, w.T, bias)

    def norm(name, x):
        return functional.layer_norm(x, (WIDTH,), weights[f"{name}.scale"], weights[f"{name}.bias"])

    x = norm("words", functional.embedding(ids, weights["words"]))
    hiding = ((mask - 1) * 10_000).float()[:, None, None, :]
    for n in range(LAYERS):
        heads = (linear(f"{n}.{p}", x).unflatten(2, (HEADS, -1)).transpose(1, 2) for p in "qkv")
        mixed = functional.scaled_dot_product_attention(*heads, hiding).transpose(1, 2).flatten(2)
        x = norm(f"{n}.mixed", x + linear(f"{n}.out", mixed))
        x = norm(f"{n}.end", x + linear(f"{n}.down", functional.gelu(linear(f"{n}.up", x))))
    return x


def encoders(device, batches):
    model = sr.Model(encoder(LAYERS, WIDTH, HEADS, WORDS))
    weights = {name: torch.tensor(w, device=device) for name, w in model.parameters.items()}
    for batch in batches:
        feeds = {n: torch.tensor(x, device=device) for n, x in text(batch, LENGTH, WORDS).items()}
        calls = contenders(model, feeds, lambda f=feeds: eager_encoder(weights, **f), device)
        yield Result(f"A BERT-sized encoder, {batch} x {LENGTH}", "ms", race(calls))


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="try this script on the CPU, small")
    is_rehearsal = parser.parse_args().rehearse
    if not (is_rehearsal or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU")
    device = "cpu" if is_rehearsal else "cuda"
    name = "The CPU" if is_rehearsal else torch.cuda.get_device_name()
    print(f"{name}, PyTorch {torch.__version__}, float32.", report.HEAD, sep="\n")
    with torch.no_grad():
        print(report.row(elementwise(device, 1 << (20 if is_rehearsal else 28))), flush=True)
        for result in encoders(device, [2] if is_rehearsal else [1, 32]):
            print(report.row(result), flush=True)


if __name__ == "__main__":
    main()
