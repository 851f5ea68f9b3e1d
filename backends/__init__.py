"""The worker processes. Nothing here imports the gateway."""
