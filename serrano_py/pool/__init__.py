"""The threads, and the native loop in which they run the tiles of kernels."""
