"""Carries out a Plan: an exec for one process, the supervisor for many."""
