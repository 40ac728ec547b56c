"""From what was seen of a job to named causes, each with evidence and a flag."""
