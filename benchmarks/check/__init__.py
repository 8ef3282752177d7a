"""What the check costs, and how near ordinary programs come to its limits."""
