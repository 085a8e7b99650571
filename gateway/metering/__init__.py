"""What a request may cost, and what its response says that it did. No I/O."""
