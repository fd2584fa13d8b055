"""Running a user's NumPy code on stand-ins for arrays, which record a graph of what it does.

NumPy's arrays change and share memory, and a graph's symbols do neither. So the code is given
*handles* (`handles.py`), each of which refers to a *storage* by way of a chain of *views*. A write
gives the storage a new symbol, and every view reads from the latest. PyTorch calls this
functionalization.

    attempts.py     tracing a function from start to end
    tracer.py       the state of one trace
    handles.py      the stand-ins; `storage.py` and `views.py` are what an array's is made of
    calls.py        a call on handles; `writing.py` if it writes, `arithmetic.py` on numbers
    control.py      loops and branches
    guards.py       Python's branches on open lengths and numbers
    constants.py    what the graph takes in as it is
    outside.py      changes that a trace would not repeat; `naming.py` finds what may change
    proxies.py      `serrano_py.numpy`; `shadowing.py` does as much for four built-ins
"""
