"""Plain data: traces, answers and errors, and what each column means."""
