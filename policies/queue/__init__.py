"""A leaky bucket before one upstream: whose turn it is (fair_queue), and when (dispatcher)."""
