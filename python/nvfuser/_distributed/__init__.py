"""Running a fusion on shards, as ordinary fusions with torch's collectives between them.

agreement -> graph -> rules -> strategies -> lowering (with moves, into nodes) -> stages.
`runner` calls them, and keeps the plans.
"""
