"""Redis: how to reach it (link), how calls are batched (channel), and what they say (store)."""
