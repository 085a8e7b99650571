"""A leaky bucket in front of one upstream: whose turn it is (turns), and when (dispatcher)."""
