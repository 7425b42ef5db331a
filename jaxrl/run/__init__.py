"""The run folder, and what a run shows in the terminal."""
