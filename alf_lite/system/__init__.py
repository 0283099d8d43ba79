"""Processes and the machine under them: workers, learners, devices, threads and seeds."""
