"""Attention in tiles or in a fused kernel, so that its scores are never stored."""
