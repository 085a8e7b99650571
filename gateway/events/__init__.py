"""Events for a webhook: noticing them, and sending them."""
