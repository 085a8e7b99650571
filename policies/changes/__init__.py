"""Bans, overrides, grants and plans: made at run time, stored, and followed by the fleet."""
