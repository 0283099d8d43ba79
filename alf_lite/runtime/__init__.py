"""The current run, and what follows it: schedules, summaries and episode metrics."""
