"""`--check`: run a module before and after the passes."""
