"""Watching a live job: sampling, diagnoses, the live view and reports."""
