"""What bf16lower itself takes: in a call, in the first call, and in the passes."""
