"""Each algorithm is one file: a `collect` in NumPy, and a loss that runs inside any engine."""
