"""Real parts for the tests: the command, origins, Redis, and a client that sends exact bytes."""
