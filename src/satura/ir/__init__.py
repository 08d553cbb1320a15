"""The three languages that a program passes through: `graph` (primitives on tensors), `values` (functions of named
axes) and `tiles` (loop nests). The modules beside them hold what all three share: dtypes, sizes and indices."""
