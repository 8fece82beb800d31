"""Answers as HTML, for the web app and for reports alike."""
