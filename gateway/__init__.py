"""A rate-limiting reverse proxy. Speaks HTTP; `policies` decides."""
