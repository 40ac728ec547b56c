"""What a batch scheduler or an outer launcher has granted."""
