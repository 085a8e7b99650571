"""The clients: what they send, and the ways of sending it."""
