"""The one way to time, and the one way to print."""
