"""The measured search, which `graph.regions` runs on each region. `tuner` takes batches of candidates from `beam`, and
`checker` builds them and has `harness` check and time them in a `worker` process."""
