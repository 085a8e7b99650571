"""What operators do and read: bans, overrides, grants, usage and the export."""
