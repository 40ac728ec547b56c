"""Checks of the machine and the environment before a long job."""
