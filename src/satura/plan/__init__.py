"""From compiled regions to the plan of a graph: its calls, its memory, its megakernel's tasks and its file."""
