"""What the audio and image backends share."""
