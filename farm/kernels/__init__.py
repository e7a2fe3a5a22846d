"""The kernel producer: it turns a plan into steps, and publishes their results."""
