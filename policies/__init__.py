"""Decides what may pass, and when. Knows no HTTP."""
