"""The farm's live state in Redis: waiting shards, leases, events and workers."""
