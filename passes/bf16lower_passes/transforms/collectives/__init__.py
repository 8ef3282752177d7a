"""Collectives in 16 bits, whether the program or the partitioner asks for them."""
