"""What exists, what this job may use and what is installed."""
