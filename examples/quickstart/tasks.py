"""A Celery app that needs no server. In this folder, run each of these in a terminal:

celery -A tasks beat -S taskq
celery -A tasks worker --pool solo
celery -A tasks taskq list
"""

from datetime import UTC, datetime

from celery import Celery

from celery_taskq_beat import cron, current_fire

app = Celery("quickstart", broker="sqla+sqlite:///broker.sqlite3")
app.conf.worker_redirect_stdouts = False


def say(text: str) -> None:
    print(f"{datetime.now(UTC):%H:%M:%S}  {text}", flush=True)


@app.task
def heartbeat() -> None:
    say("heartbeat")


@app.task
def sync_tenant(tenant: str) -> None:
    fire = current_fire()
    say(f"synced {tenant} up to {fire.slot:%H:%M:%S}" if fire else f"synced {tenant}")


@app.task
def close_auction(auction: int) -> None:
    say(f"closed auction {auction}")


# An ordinary beat_schedule runs unchanged.
app.conf.beat_schedule = {"heartbeat": {"task": "tasks.heartbeat", "schedule": 2}}

# A sixth field is for seconds, so this fires every five seconds.
cron("* * * * * */5", sync_tenant, name="acme", static_payload={"tenant": "acme"})
