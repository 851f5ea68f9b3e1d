"""Transcription and translation on whisper.cpp."""

from backends.whisper.backend import WhisperBackend

__all__ = ["WhisperBackend"]
