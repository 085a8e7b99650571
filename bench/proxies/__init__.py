"""The gateway and its peers, each set up to enforce the same three limits."""
