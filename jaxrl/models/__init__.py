"""Model families, their configs, and the hubs that serve them."""
