"""The gateway beside its peers, and beside itself. `python -m bench --help` lists the scenarios."""
