"""The first IR: a DAG of twelve primitives on tensors. Front ends build it, and `partition` cuts it into regions."""
