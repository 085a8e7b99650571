"""What a process reports: counts, the top subjects, and its logs."""
