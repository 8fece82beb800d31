"""An answer as terminal text, JSON, CSV or HTML."""
