"""A suite is a module whose SCENARIOS each take a Rig and return a Table."""
