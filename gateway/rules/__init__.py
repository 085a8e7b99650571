"""The file's routes, conditions and limits, compiled. No I/O."""
