"""The static rules: pure functions from facts to findings, one file for each family."""
