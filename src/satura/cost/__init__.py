"""What a tile program costs on a device, without running it."""
