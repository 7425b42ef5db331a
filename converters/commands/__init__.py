"""The converter's command line. It is an entry point, so unlike the rest of `converters` it builds on `jaxrl`."""
