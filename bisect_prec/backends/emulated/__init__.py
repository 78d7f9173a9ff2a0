"""A format emulated on the CPU, node by node."""
