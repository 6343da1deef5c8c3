from types import SimpleNamespace

from celery_taskq_beat.testing import ManualBeat
from tests.docs.pages import ROOT, run_examples


def tenant(slug, hour, zone="UTC", pays=True):
    return SimpleNamespace(slug=slug, hour=hour, zone=zone, pays=pays)


def test_the_schedules_keep_up_with_the_tenants(app):
    def reports_until(hour):
        fired = beat.advance_to(f"2027-01-01T{hour}:00")
        return [(*task.args, task.slot.hour) for task in fired if task.actor == "report"]

    tenants = [tenant("acme", 10, "Asia/Tokyo"), tenant("globex", 3), tenant("hooli", 3)]
    with ManualBeat(app, start="2027-01-01T00:58", inline=True) as beat:
        run_examples(ROOT / "docs/syncing.md", app=app, load_tenants=lambda: tenants)
        assert reports_until("02") == [("acme", 1)]
        tenants[1:] = [tenant("globex", 4), tenant("initech", 3), tenant("late", 3, pays=False)]
        assert reports_until("04") == [("initech", 3), ("globex", 4)]
