"""The workers: their start, supervision, share of memory and end."""

from gateway.fleet.fleet import Fleet
from gateway.fleet.observer import Observer
from gateway.fleet.reply import Reply

__all__ = ["Fleet", "Observer", "Reply"]
