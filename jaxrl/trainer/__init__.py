"""Assembles a job and runs the one loop, with its dry run, evaluation and stopping."""
