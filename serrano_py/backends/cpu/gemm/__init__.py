"""Matrix products. `driver.py` is the place to start."""
