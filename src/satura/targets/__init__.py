"""The machines that Satura compiles for, as data. Scheduling, costing and codegen read a `Device` from here."""
