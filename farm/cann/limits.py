"""The largest input that is accepted. Each limit is far above real use."""

MAX_FILE_BYTES = 32 << 20
MAX_NESTING = 32
MAX_KERNELS_PER_OPERATOR = 10_000

# This one is the compiler's own.
MAX_NAME_LENGTH = 200
