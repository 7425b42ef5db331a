"""The converter's command, and the translation of other tools' flags and recipes. Internal."""
