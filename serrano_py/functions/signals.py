"""Fourier transforms. A complex number is a last axis of length 2."""

from serrano_py.core.annotations import Integer, T, TensorLike
from serrano_py.operators import signals


def stft(
    x: TensorLike[T], window: TensorLike[T], frame_step: Integer[T], onesided: bool = True
) -> T:
    """The Fourier transform of each frame of x (batch, length, 1 or 2), times the window."""
    return signals.STFTOperator(frame_step, onesided)(x, window)
