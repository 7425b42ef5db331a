"""The data of a job: `sources` turns files into rows, `chat` rows into tokens, and `images` images into patches."""
