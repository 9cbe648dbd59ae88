"""Running the environment: probes in the target's Python, judged from outside."""
