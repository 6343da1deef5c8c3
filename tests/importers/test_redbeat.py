"""RedBeat, on entries that it wrote itself."""

import json
import secrets

import pytest
import redis

from celery_taskq_beat.errors import InvalidInput, StoreUnavailable
from celery_taskq_beat.importers.run import import_from
from tests.importers.support import at, by_name, exported, outcomes, reasons, written_by
from tests.support import services


def row(name, **fields):
    return {"name": name, "task": "note", "last_run_at": at(minutes=-5)} | fields


def rule(name, freq, dtstart="2031-01-31T09:15:20+00:00", **parts):
    return row(name, rrule={"freq": freq, "dtstart": dtstart, **parts})


REPEATING = [
    row("declared", seconds=7200, last_run_at=at(minutes=-100)),
    row("first saturday", crontab="0 22 1-7 * 6"),
    row("weekdays", crontab="*/20 9,17 * * mon-fri"),
    row("missed", crontab="0 * * * *", last_run_at=at(hours=-3)),
    row("interval", seconds=5400.5, args=[1], kwargs={"a": None}, options={"queue": "slow"}),
    row("relative", seconds=7200, relative=True),
    row("relative days", seconds=86400, relative=True),
    rule("month's end", "MONTHLY"),
    rule("fortnight", "WEEKLY", interval=2, byweekday=[0, 6], wkst=6, byhour=7),
    rule("last weekday", "MONTHLY", byweekday=[0, 1, 2, 3, 4], bysetpos=-1),
    rule("west", "DAILY", "2031-01-31T20:00:00-05:00"),
    rule("india", "HOURLY", "2031-01-31T20:00:00+05:30", interval=7),
    rule("counted", "DAILY", count=80),
    rule("until", "WEEKLY", until="2031-06-06T09:15:20+00:00"),
]
OTHERS = [row("off", seconds=60, enabled=False), rule("easter", "YEARLY", byeaster=0)]


@pytest.fixture(scope="module")
def source():
    url, prefix = services.require("redis"), f"taskq-test-{secrets.token_hex(6)}:"
    settings = {"timezone": "Asia/Tokyo", "redbeat_redis_url": url, "redbeat_key_prefix": prefix}
    with redis.Redis.from_url(url) as client:
        try:
            theirs = written_by("redbeat", url, REPEATING + OTHERS, settings)
            # RedBeat's manual has other programs write entries so, with no last run.
            for name, timing in {
                "by hand": {"__type__": "interval", "every": 600},
                "by hand, daily": {"__type__": "crontab", "minute": 0, "hour": [21]},
                "unknown": {"__type__": "lunar"},
                "undeclared": {"__type__": "interval", "every": 600},
            }.items():
                definition = {"name": name, "task": "note", "schedule": timing}
                client.hset(prefix + name, "definition", json.dumps(definition))
                client.zadd(f"{prefix}:schedule", {prefix + name: 0})
            client.sadd(f"{prefix}:statics", "undeclared")
            client.zadd(f"{prefix}:schedule", {f"{prefix}gone": 0})
            yield settings, theirs, client
        finally:
            for key in client.scan_iter(f"{prefix}*", count=10_000):
                client.delete(key)


@pytest.fixture
def app(app, source):
    app.conf.update(source[0], beat_schedule={"declared": {"task": "note", "schedule": 7200}})
    return app


def test_entries_carry_on_as_redbeat_would_have(app, beat, source):
    settings, theirs, client = source

    def contents():
        keys = client.scan_iter(f"{settings['redbeat_key_prefix']}*", count=10_000)
        return {key: client.dump(key) for key in keys}

    before = contents()
    report = import_from("redbeat", app=app)
    assert contents() == before
    ours = by_name(app)
    for name in (given["name"] for given in REPEATING):
        assert len(theirs[name]["slots"]) == {"counted": 5, "until": 8}.get(name, 50)
        assert ours[name].next_slots(50) == theirs[name]["slots"], name
    assert ours["off"].state == "disabled"
    assert outcomes(report) == {
        "declared": "in code",
        "celery.backend_cleanup": "obsolete",
        "undeclared": "obsolete",
        "gone": "obsolete",
        "easter": "left out",
        "unknown": "left out",
    }
    assert "byeaster" in reasons(report)["easter"]

    late = {fire.name: fire.slot for fire in beat.tick()}
    assert late == {"missed": at(minutes=-20), "by hand": at(), "by hand, daily": at(minutes=-20)}
    [fire] = [fire for fire in beat.advance(minutes=90) if fire.name == "interval"]
    assert (fire.args, fire.kwargs, fire.options) == ([1], {"a": None}, {"queue": "slow"})

    stored = exported(app)
    import_from("redbeat", app=app)
    assert exported(app) == stored


def test_tls_settings_reach_the_client(app, beat, source, monkeypatch):
    given = {}
    monkeypatch.setattr(redis.Redis, "from_url", lambda url, **it: given.update(it) or source[2])
    app.conf.update(
        redbeat_redis_url="rediss://127.0.0.1/0",
        redbeat_redis_use_ssl={"ssl_certfile": "me.pem", "ssl_ca_certs": "old.pem"},
        redbeat_redis_options={"ssl_ca_certs": "ca.pem", "retry_period": 60},
    )
    import_from("redbeat", app=app)
    assert given == {"ssl_certfile": "me.pem", "ssl_ca_certs": "ca.pem"}


def test_a_wrong_location_is_named_without_its_password(app, beat, tmp_path):
    app.conf.redbeat_key_prefix += "other:"
    with pytest.raises(InvalidInput, match="redbeat_key_prefix"):
        import_from("redbeat", app=app)
    for location, error in {
        f"unix://:hunter2@{tmp_path}/absent.sock?password=hunter2": StoreUnavailable,
        "sentinel://:hunter2@localhost": InvalidInput,
    }.items():
        with pytest.raises(error) as raised:
            import_from("redbeat", location, app=app)
        assert "hunter2" not in str(raised.value)
