"""Reading the Python program that a job starts. Its source is parsed, and never imported or run."""
