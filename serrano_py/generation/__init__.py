"""Text generation: a decoder's tokens as a stream, with a KV cache that is reused across prompts.

`generator.py` is the loop of prefill and decode steps, `decoders.py` feeds the model and holds its
KV cache, `context.py` checks its other inputs, and `sampling.py` picks each token. The other files
answer one question: does a run that starts from a KV cache give what a run over the whole text
would? `reuse.py` explains the proof.
"""

from serrano_py.generation.generator import Generator

__all__ = ["Generator"]
