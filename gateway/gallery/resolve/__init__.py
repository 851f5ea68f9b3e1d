"""From a model's name or URL to a plan of what to install."""
