"""Turns a Situation and Settings into a Plan. No I/O and no os.environ."""
