"""Job scripts and their configs: reading, judging and writing them."""
