"""Running plans: the pool, the life of a run, delegates, models and the scheduler."""
