"""The checks of `farm doctor`. Each yields findings, and none stops at the first problem."""
