"""Bans, overrides and grants: made while the gateway runs, stored, and followed by the fleet."""
