"""The side that faces clients: listeners, and HTTP/1.1 on each connection."""
