"""What a tile program costs on a GPU."""
