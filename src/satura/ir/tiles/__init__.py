"""The IR of loop nests over tiles. `schedule` makes it from terms, `cost` prices it, and `codegen` prints it."""
