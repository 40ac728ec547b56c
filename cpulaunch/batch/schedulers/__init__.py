"""For each scheduler: how to ask it for a job, and how a running job gets its next turn."""
