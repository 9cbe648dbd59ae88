"""Slurm: the options of a job, its script, its allocation while it runs, and its record afterwards."""
