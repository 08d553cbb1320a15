"""The cost model of a GPU: a tile program goes in, and each kernel's resources and seconds come out."""
