class HchunkError(Exception):
    """A problem that the user can mend. The message names the file or key, and the cause."""
