from commands import job, need, no_inherited_job, pslite, run  # noqa: F401
