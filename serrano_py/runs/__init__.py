"""The life of a run: its admission, its waits, its delegates, and the callers who wait for it."""
