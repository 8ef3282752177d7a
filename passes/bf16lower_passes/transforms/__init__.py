"""The passes, in a folder for each family. No family imports another."""
