"""What every route shares: guards, limits, bodies, cancellation and streaming."""
