"""Keeps the notebook and a session in step, by sending only what one side has changed.

The notebook's `Replica` and rank 0 each keep the ledger from cell to cell, and send what differs from their snapshots.
Each package names the one that it follows. Where that does not fit, the replica is reset and both sides begin anew.

A name that the notebook has rebound is deleted in the session, and sent when a cell needs it. So a plain cell's large
values do not cross, and no stale value can be read.
"""
