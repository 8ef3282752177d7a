"""The other ways to run those models: by hand, with jmp, and in PyTorch."""
