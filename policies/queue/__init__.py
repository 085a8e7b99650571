"""A leaky bucket before one upstream: who is next (priority_queue, fair_queue), and when."""
