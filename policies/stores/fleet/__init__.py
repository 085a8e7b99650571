"""The store that a fleet shares, and all that lets it outlive Redis."""
