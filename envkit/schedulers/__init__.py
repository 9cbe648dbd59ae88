"""Batch schedulers. `interface.py` says what a job script needs from one, and each has a folder of its own."""
