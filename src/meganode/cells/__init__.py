"""Many clusters as one: a parent takes workloads, and its cells run them."""
