"""The life of a run: its admission, its waits, its delegates, and the callers who wait for it.

Start with `active.py`. A run is a coroutine that needs no event loop (`driver.py`), and there are
three ways to wait for one: `blocking.py`, `awaiting.py` and `futures.py`. `room.py` holds the
policy of admission control, and `dispatch.py` makes every call to a delegate.
"""
