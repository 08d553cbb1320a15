"""What a GPU adds to a tile program. schedule/gpu fills it in, cost/gpu prices it, and codegen/gpu prints it."""
