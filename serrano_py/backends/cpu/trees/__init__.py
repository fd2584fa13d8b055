"""Tree ensembles: `packing.py` lays the trees out, and `walking.py` takes rows down them."""
