"""Running a user's NumPy code on stand-ins for arrays, which record a graph of what it does.

NumPy's arrays change and share memory, and a graph's symbols do neither. So the code is given
*handles* (`handles.py`), each of which refers to a *storage* by way of a chain of *views*. A write
gives the storage a new symbol, and every view reads from the latest. PyTorch calls this
functionalization.
"""
