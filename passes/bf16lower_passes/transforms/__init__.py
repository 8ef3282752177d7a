"""One package for each pass. None imports another."""
