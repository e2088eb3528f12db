"""FusionDefinition, with its handles, its `ops` and `sched`, and the cache that equal definitions share."""
