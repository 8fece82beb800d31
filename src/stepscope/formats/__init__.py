"""One folder per format, each with a `FORMAT`. The modules beside them help readers to fill the tables."""
