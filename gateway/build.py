"""Which build is running. Both are made from the same source, and behave alike."""

from policies import batching

BUILD = "plain" if str(batching.__file__).endswith(".py") else "compiled"
