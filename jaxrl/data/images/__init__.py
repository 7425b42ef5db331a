"""From image files to the normalised tiles that a vision encoder cuts into patches."""
