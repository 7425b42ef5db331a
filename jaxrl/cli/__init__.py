"""The `jaxrl` command, with a file for each subcommand."""
