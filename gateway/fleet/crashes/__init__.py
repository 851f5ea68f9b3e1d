"""What follows a worker's death: the diagnosis, the report, and the decision to fall back."""
