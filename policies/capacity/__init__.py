"""Finds how many requests an upstream can usefully work on: `in_flight = "auto"`."""
