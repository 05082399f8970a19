"""The study file: its schema, its loader, and the resolution of its variants."""
