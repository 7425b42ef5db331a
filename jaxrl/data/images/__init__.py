"""From image files to normalised tiles."""
