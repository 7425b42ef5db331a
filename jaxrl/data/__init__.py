"""From files to rows, from rows to examples, and from examples to each step's batch."""
