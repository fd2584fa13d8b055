"""Convolutions and pooling, on images whose channels come last (NHWC)."""
