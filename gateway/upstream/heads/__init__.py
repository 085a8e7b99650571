"""Writes the head that goes on, in each direction, from the bytes of the one that came."""
