"""Kernels that put elements in order, or search among those that are.

Sorts are made of bitonic networks on integer keys. A vectorized quicksort, such as NumPy's, is
about as fast on one thread. But it needs an instruction that compresses lanes, or a table for one,
and threads cannot share its first partition.

A graph holds only `TopK`. The trace splits one of whole lines into a sort and an argsort, and drops
whichever is not read.
"""
