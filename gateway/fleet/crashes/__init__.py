"""What follows a worker's death: the diagnosis, the report and the fallback."""
