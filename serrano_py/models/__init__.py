"""Models: graphs that are ready to run, with their parameters."""
