"""From a model to primitives, through one library of composite ops."""
