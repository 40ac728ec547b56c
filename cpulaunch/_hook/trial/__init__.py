"""What runs in a trial of `tune` or `compare`: its progress log, and the diversion of its writes."""
