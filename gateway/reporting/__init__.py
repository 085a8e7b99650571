"""What a process has to tell: counts, the top subjects, and its logs."""
