"""Replays access logs through the limiter, on the clock of the log."""
