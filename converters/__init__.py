"""Readers and writers between other tools' files and named NumPy arrays. Internal."""
