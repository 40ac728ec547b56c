"""What each rank of a DDP job gets."""
