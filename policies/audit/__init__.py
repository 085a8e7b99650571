"""The audit trail, and the state of each call that has an idempotency key."""
