"""Rewrites that several passes build on."""
