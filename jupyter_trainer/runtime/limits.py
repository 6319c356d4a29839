"""How much may travel. Each is far above real use, and turns hours of waiting into a prompt refusal."""

VARIABLES_BYTES = 200 * 10**9
"""The most bytes in all inputs of a job together, and in each of its results."""
FILES, FILES_BYTES = 1_000_000, 200 * 10**9
"""The most that is sent ahead to a remote job."""
MESSAGE_BYTES = 256 << 20
"""The most bytes in one frame on the wire, and so in one `display()`."""
TRIALS = 1000
