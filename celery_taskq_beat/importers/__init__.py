"""Moves schedules in from other schedulers, and out to a file and back.

    a reader      peer_tables, redbeat, celerybeat or crontab gives entries; document gives rows
    preparing     turns entries into rows, with no transaction open
    merging       decides, by pure rules, between a row that arrives and one that is stored
    storing       writes it all in one transaction

`run.import_from` takes those steps, and `exporting.export` writes what `document` reads.
`following` takes them again and again for django-celery-beat, a few rows at a time.
"""

SOURCES = (
    "django-celery-beat",
    "sqlalchemy-celery-beat",
    "redbeat",
    "celerybeat",
    "crontab",
    "json",
)
