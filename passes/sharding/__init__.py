"""The sharding engine, shared by every kind of parallelism.

A sharding pass chooses a `ShardingPlan`, writes it as annotations, and runs the passes
`shard-propagate`, `shard-collectives` and `shard-localise`: see `pipeline.py`.
"""
