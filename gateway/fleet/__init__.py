"""Starts and supervises the workers, queues their requests, and shares the memory among them."""

from gateway.fleet.fleet import Fleet
from gateway.fleet.observer import Observer
from gateway.fleet.reply import Reply

__all__ = ["Fleet", "Observer", "Reply"]
