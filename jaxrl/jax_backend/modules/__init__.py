"""One Flax decoder for every text family, and the names and shapes of its weights."""
