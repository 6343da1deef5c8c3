"""`celery taskq import` and `export`, as processes."""

import json

from tests.support.databases import migrate


def test_from_a_crontab_through_an_export_to_another_store(project):
    first, second = (f"sqlite:///{project.folder}/{name}.sqlite3" for name in ("a", "b"))
    project.write(taskq_url=first)
    crontab = "0 9 * * 1 note\n0 3 * * * \x1b[2Jbackup.sh\n"
    importing = ("import", "--from", "crontab", "-")

    dry = project.taskq(*importing, "--dry-run", input=crontab, check=False)
    assert "1 created, 1 left out" in dry.stdout and "no store yet" in dry.stderr
    assert "Not carried over:" in dry.stdout and "\x1b" not in dry.stdout
    assert not list(project.folder.glob("*.sqlite3"))

    migrate(first)
    real = project.taskq(*importing, "--json", input=crontab, check=False)
    report = json.loads(real.stdout)
    assert (dry.returncode, real.returncode) == (3, 3)
    assert report["counts"] == {"schedules": {"created": 1, "left out": 1}}
    assert [note["name"] for note in report["notes"]] == ["line 2"]

    assert "Exported 1 schedule, 0 one-offs" in project.taskq("export", "all.json").stderr
    file = project.folder / "all.json"
    assert file.stat().st_mode & 0o077 == 0
    written = file.read_text()
    project.write(taskq_url=second)
    failed = project.taskq("export", "all.json", check=False)
    assert failed.returncode == 1 and "There is no store" in failed.stderr
    assert file.read_text() == written

    migrate(second)
    assert "1 created" in project.taskq("import", "--from", "json", "all.json").stdout
    copied = json.loads(project.taskq("export").stdout)
    assert copied["schedules"] == json.loads(written)["schedules"]
