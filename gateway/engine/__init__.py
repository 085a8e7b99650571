"""From a request to the charges that it meets. `run`, `explain` and `simulate` share it."""
