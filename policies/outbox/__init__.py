"""Messages that are kept until they are delivered: in Redis, in the SQLite file, or in memory."""
