"""Text generation for `satura generate`. `loading` turns a model's name into two plans, one for the prompt and one for
each later token, and `decoder` runs them."""
