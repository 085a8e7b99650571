"""The side that faces upstreams: pools, health, and HTTP/1.1 on each connection."""
