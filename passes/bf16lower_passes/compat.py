"""Every use of JAX's private modules, and every test of its version."""
