"""When the host waited, and for what. Every figure and prediction that tells waiting from working reads this."""
