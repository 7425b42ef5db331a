"""The converter's commands, which both `jaxrl convert` and `python -m converters` run."""
