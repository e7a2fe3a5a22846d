"""What a compile reads."""
