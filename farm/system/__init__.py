"""The host: its files, processes and logs, and the Redis client. It knows nothing of builds."""
