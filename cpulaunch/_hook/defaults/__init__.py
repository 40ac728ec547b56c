"""What every launch does: threads, placement and memory."""
