"""What the compiler makes and the executor runs, as plain data."""
