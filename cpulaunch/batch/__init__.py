"""Job scripts, and jobs that outlive their walltime."""
