"""One small record of each build, which no sweep removes, and what the records of a period add up to."""
