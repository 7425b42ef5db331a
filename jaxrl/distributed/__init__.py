"""Several processes that make one run, on either engine."""
