"""Read and write modules in each format."""
