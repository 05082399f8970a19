"""The network interface, its layers, and the adapter for users' modules."""
