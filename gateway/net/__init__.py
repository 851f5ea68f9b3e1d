"""Outgoing HTTP: the one client, and the policy on which addresses it may reach."""
