"""A receipt for each form that was posted to the admin pages, so that none acts twice."""

from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import select

from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.tables import receipts

KEPT_FOR = timedelta(days=7)
_MOST_PRUNED = 100


class Receipt(NamedTuple):
    form: str  # a digest of what was posted
    request: str  # a random mark of the request that acts on it
    subject: str  # a digest of the action and the page that it concerns
    who: str | None
    made_at: datetime
    outcome: str | None  # JSON; `None` until the action is known to have ended


_ALL = select(*receipts.c[Receipt._fields])


def claim(link: Link, receipt: Receipt) -> Receipt | None:
    """Stores the receipt unless its form has one, and gives the one that stands."""
    link.execute(link.dialect.upsert(receipts, ["form"]).values(receipt._asdict()))
    row = link.execute(_ALL.where(receipts.c.form == receipt.form)).first()
    return Receipt(*row) if row else None


def settle(link: Link, form: str, subject: str, outcome: str) -> None:
    change = receipts.update().values(subject=subject, outcome=outcome)
    link.execute(change.where(receipts.c.form == form))


def void(link: Link, form: str) -> None:
    link.execute(receipts.delete().where(receipts.c.form == form))


def latest(link: Link, subject: str, since: datetime, *, apart_from: str) -> Receipt | None:
    query = _ALL.where(
        receipts.c.subject == subject, receipts.c.made_at >= since, receipts.c.form != apart_from
    )
    row = link.execute(query.order_by(receipts.c.made_at.desc()).limit(1)).first()
    return Receipt(*row) if row else None


def prune(link: Link, now: datetime) -> None:
    old = select(receipts.c.form).where(receipts.c.made_at < now - KEPT_FOR).limit(_MOST_PRUNED)
    if forms := list(link.execute(old).scalars()):
        link.execute(receipts.delete().where(receipts.c.form.in_(forms)))
