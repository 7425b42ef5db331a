"""From files, hub sets and functions to rows."""
