"""Replays access logs through the engine, on the clock of the log."""
