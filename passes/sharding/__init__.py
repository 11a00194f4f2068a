"""The sharding engine, shared by every kind of parallelism.

A sharding pass chooses seeds, as annotations, and then runs the same three stages:
`propagate`, `insert_collectives` and `localise`.
"""
