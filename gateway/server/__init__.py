"""The side that faces clients: listeners, their connections, and our own answers."""
