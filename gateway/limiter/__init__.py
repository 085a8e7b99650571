"""Decides whether a request may pass, and settles its charges when it ends."""
