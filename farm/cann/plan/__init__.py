"""What to compile."""
