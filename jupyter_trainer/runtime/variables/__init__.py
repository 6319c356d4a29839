"""Moves variables to a job, and its changes back.

1. `packing` pickles each variable as a *part* of one object graph, so sizes and errors go by variable. A part refers
   to the objects of earlier ones by number. Pickle's memo gives both sides the same numbers, kept in a `ledger`.
2. Arrays and tensors leave the pickle as address ranges. Overlapping ranges form a *block* (`memory`), which the
   `store` keeps in chunks. Functions arrive bound to the other side's namespace.
3. `unpacking` loads the parts. One that fails is loaded with gaps, and only values that reach a gap are lost.
4. Before the cell runs, `tracking` takes `snapshots` of every object received, one level deep.
5. The `reply` has the new variables, a `Patch` for each object that differs, and the chunks that have changed.
6. The notebook decodes everything first. It then writes memory, attributes, containers, and `__setstate__` last.
   `pull` does the same to a fresh load of the inputs.

Stored jobs refer to the `rebuild_*`, `restore_*` and `fill_*` functions and to `Patch` by module and name, so
those keep their place and their arguments.
"""
