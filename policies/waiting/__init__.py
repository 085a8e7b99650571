"""Where requests wait.

`room` knows everyone who waits, and `line` says who is next. A line is opened by an upstream's pace
and slots (`queue`), or by a limit's verdict (`holds`).
"""
