"""`envkit init`: from the files that a project already has to a spec and a lock."""
