from commands import job, need, run  # noqa: F401
