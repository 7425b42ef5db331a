"""Weight files (Hugging Face, PEFT, Orbax and quantised ones) as named arrays."""
