"""Reading what a script asks its scheduler for."""
