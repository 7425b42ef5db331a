"""The `jaxrl` command. A subcommand with work of its own has a file, and `convert` is in `converters`."""
