"""Text generation. `language_model` is the way in. `loading` turns a model's name into weights and plans, which
`building` makes the first time, and `decoder` runs them."""
