"""What the dialects share: request fields and limits, images, model lookup, and running a request."""
