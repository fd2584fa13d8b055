"""Text generation: a decoder's tokens as a stream."""

from serrano_py.generation.generator import Generator

__all__ = ["Generator"]
