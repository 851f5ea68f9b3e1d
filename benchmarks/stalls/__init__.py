"""How long the largest requests and replies hold the gateway's event loop."""
