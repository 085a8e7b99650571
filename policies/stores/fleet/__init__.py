"""The store that a fleet shares, and what keeps it serving while Redis is down."""
