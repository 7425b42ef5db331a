"""Recipes that ship in the wheel, as `jaxrl.recipes`."""
