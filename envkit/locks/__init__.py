"""Locks and listings: one reader for each format, all returning one model."""
