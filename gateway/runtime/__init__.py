"""Processes and their lives: starting, reloading, draining."""
