"""The side that faces upstreams: connections, pools, and relaying an exchange."""
