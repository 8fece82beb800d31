"""Intel Gaudi (HPU): torch.profiler traces, and the Synapse profiler's timelines and tables."""
