"""The worker daemon: it claims shards, runs them in sandboxes and stores what they make."""
