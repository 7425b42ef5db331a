"""Rewards: Python functions and sequence-classification models, summed by weight."""
