"""Text generation: a published language model as two plans, and the loop that runs them."""
