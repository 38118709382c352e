"""What the tests make of a program's output."""


def without_waiting(text):
    """Leaves out the warnings of a slow start, which a busy machine causes."""
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if "waiting for the job to start" not in line)
