"""What is measured. The tests use these too."""
