"""Workers on a Ray cluster. Imported only when RAY_ADDRESS is set."""
