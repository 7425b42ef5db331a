"""LLaMA-Factory's and TRL's flags, as a native config."""
