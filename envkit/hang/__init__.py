"""Finding the rank that a job waits for: from the stacks of a running job, or from flight-recorder dumps."""
