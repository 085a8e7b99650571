"""Where each gateway keeps summaries of its traffic, for any gateway of the fleet to read."""
