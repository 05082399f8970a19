"""The implementations of the commands in `brainmgf.api`."""
