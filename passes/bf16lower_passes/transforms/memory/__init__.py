"""The passes that trade time for memory, by tiling and recomputing."""
