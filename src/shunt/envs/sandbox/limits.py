"""The limits on an answer."""

MEMORY_BYTES = 2 << 30  # address space of each process
FILE_BYTES = 8 << 20
SCRATCH_ENTRIES = 64
OPEN_FILES = 64
PROCESS_STARTS = 16
THREAD_STARTS = 1024
KEPT_OUTPUT_BYTES = 512 << 10  # from the start of the output, and again from its end
KEPT_FILE_BYTES = 64 << 10
VALUE_BYTES = 32 << 20


def wall_seconds(cpu_seconds: float) -> float:
    """Loose, so that a busy machine does not fail a correct answer."""
    return 4 * cpu_seconds + 2


def fixed_limit(kind: int, value: int) -> tuple[int, int]:
    """A soft and a hard rlimit that cannot be raised: the value, or the system's own if that is lower."""
    import resource  # Windows has none, and the trainer must get as far as saying so

    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    return value, value
