"""StableHLO passes, and the analyses that they share. Private to bf16lower."""
