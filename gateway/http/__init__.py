"""HTTP as values and rules, with no I/O."""
