"""The `jaxrl` command, with a file for each subcommand. That of `convert` is in `converters`, which also runs alone."""
