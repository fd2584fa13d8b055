"""Where plans meet threads: one plan's run, on the CPU's pool or on a GPU's queue.

Start with `execute.py`, which binds a plan, waits for admission and hands over to `pool_run.py` or
`queue_run.py`. Both extend `plan_run.py`, which holds the tasks that Python performs.
"""
