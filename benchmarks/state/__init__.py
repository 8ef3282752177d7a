"""What state in few bits costs and gives."""
