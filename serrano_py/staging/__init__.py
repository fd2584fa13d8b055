"""`sr.jit` and its transforms: from a call's arguments to a model, and from its outputs back.

    function.py     the public class, and the path of a call
    signatures.py   which of a call's lengths and numbers a trace is made for, and which stay open
    traces.py       one trace, compiled: how it is fed, and what becomes of its outputs
    cache.py        the traces of one function
    transforms.py   grad, jacobian and vmap, as functions on handles
    embedding.py    a function in somebody else's graph: on symbols, as an operator, as a model

`tracing/` runs the user's code. There is no runtime here: a trace is an ordinary `Model`.
"""
