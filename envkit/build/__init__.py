"""Making locks, and making environments from them."""
