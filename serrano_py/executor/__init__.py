"""Where plans meet threads: one plan's run, on the pool or on a GPU's queue."""
