from commands import no_inherited_job, pslite  # noqa: F401
