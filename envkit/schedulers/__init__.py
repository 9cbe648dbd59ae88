"""Batch schedulers. `interface.py` says what envkit reads from one, and `planning.py` what it needs to write a job."""
