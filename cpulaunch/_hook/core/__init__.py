"""What every feature of the hook builds on."""
