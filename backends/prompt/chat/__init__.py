"""Chats to text, through a Jinja template or Go templates."""
