"""From the names in a config to the files of its models."""
