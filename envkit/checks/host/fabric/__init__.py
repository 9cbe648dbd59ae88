"""The `host.fabric` check: whether NCCL can use the fast network between the nodes, or would fall back to TCP."""
