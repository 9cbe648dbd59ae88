"""`verify` across the nodes of an allocation, and the steps between them."""
