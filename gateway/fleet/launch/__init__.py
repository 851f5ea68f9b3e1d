"""Starting and watching a worker's process, on this machine or on Ray."""
