"""Tokens, host names and headers, and the command that serves the pages."""

import os
import pty
import re
import signal
import subprocess
import sys
import time

import pytest

from celery_taskq_beat import ConfigurationError
from celery_taskq_beat.admin import access, asgi_app, django_urls, flask_blueprint
from celery_taskq_beat.admin.mounts import serving
from celery_taskq_beat.admin.server import listen
from celery_taskq_beat.admin.site import Site
from tests.admin.client import Operator, client_of, connected
from tests.admin.scene import TOKEN


@pytest.mark.parametrize("mount", [asgi_app, flask_blueprint, django_urls])
@pytest.mark.parametrize("given", [{}, {"token": ""}, {"token": "short"}, {"authorize": True}])
def test_mounting_needs_a_token_or_a_check(app, mount, given):
    with pytest.raises(ConfigurationError, match=r"token|authorize"):
        mount(app, **given)


def test_signing_in_leads_back_and_keeps_the_token_out_of_sight(app, beat):
    visitor = Operator(client_of(asgi_app(app, token=TOKEN), "https://ops.example"))
    page = visitor.open("/schedules?state=failing")
    assert (page.status, "Schedules" in page.text) == (401, False)
    assert visitor.open("/", token=TOKEN).status == 401
    assert visitor.submit(page.form("sign-in"), token="wrong é").status == 401
    assert visitor.submit(page.form("sign-in"), token=TOKEN, csrf_token="").status == 401

    response = visitor.submit(page.form("sign-in"), token=f" {TOKEN}\n").response

    assert response.url == "https://ops.example/schedules?state=failing"
    cookie = response.history[0].headers["set-cookie"]
    assert all(flag in cookie for flag in ("HttpOnly", "Secure", "SameSite=lax"))
    assert TOKEN not in cookie + response.text


@pytest.mark.parametrize(
    "target", ["//elsewhere.example", "https://elsewhere.example/", "/\\x", "//"]
)
def test_signing_in_leads_nowhere_else(app, beat, target):
    visitor = Operator(client_of(asgi_app(app, token=TOKEN)))
    page = visitor.submit(visitor.open("/").form("sign-in"), token=TOKEN, next=target)
    assert page.response.history[0].headers["location"] == "/"


def test_a_session_ends_with_time_or_a_new_token(app, operator, monkeypatch):
    renewed = client_of(asgi_app(app, token=f"new-{TOKEN}"))
    renewed.cookies = operator.client.cookies
    assert renewed.get("/").status_code == 401

    [session] = [it.value for it in operator.client.cookies.jar if "session" in it.name]
    later = time.time() + access.SESSION_SECONDS + 1
    for status in (200, 401):
        cookie = {"Cookie": f"taskq_session={session}"}
        assert operator.client.get("/", headers=cookie).status_code == status
        monkeypatch.setattr(time, "time", lambda: later)


@pytest.mark.parametrize(
    ("headers", "when_open", "with_token"),
    [
        ({"Host": "localhost:8765"}, 200, 401),
        ({"Host": "[::1]:8765"}, 200, 401),
        ({"Host": "192.0.2.7"}, 400, 401),
        ({"Host": "OPS.example:443"}, 400, 401),
        ({"Host": "localhost.elsewhere.example"}, 400, 400),
        ({"Host": "["}, 400, 400),
        ({"X-Forwarded-For": "192.0.2.7"}, 400, 401),
    ],
)
def test_the_host_header_is_checked(app, beat, headers, when_open, with_token):
    def status(token, hosts):
        site = Site(app, token=token, hosts=hosts, actions=False, show_arguments=False)
        return client_of(serving(site)).get("/schedules", headers=headers).status_code

    assert (status(None, ()), status(TOKEN, {"ops.example"})) == (when_open, with_token)


def test_pages_allow_no_script_framing_or_other_host(operator):
    for path in ("/", "/schedules", "/nowhere"):
        page = operator.open(path)
        policy = page.response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "script" not in policy and "unsafe" not in policy
        assert page.response.headers["cache-control"] == "no-store"
        addresses = [its[name] for _, its in page.elements for name in {"href", "src"} & set(its)]
        assert all(re.match("#|/(?!/)", address) for address in addresses)


def test_a_huge_form_is_refused(operator):
    assert operator.client.post("/sign-in", data={"token": "x" * 500_001}).status_code == 413


def test_the_command_serves_read_only_on_loopback(project, migrated_url):
    server = project.write(taskq_url=migrated_url).start("taskq", "admin", "--port=0")
    url = re.search(r"http://127.0.0.1:\d+", server.wait_for_log("read-only").log)[0]

    with connected(url) as client:
        assert "No beat is alive" in client.get("/").text
        assert client.get("/", headers={"Host": "elsewhere.example"}).status_code == 400
    server.send(signal.SIGINT)
    assert (server.wait(), "Traceback" in server.log) == (0, False)


def test_the_command_runs_a_schedule_and_logs_no_token(project, migrated_url):
    project.write(taskq_url=migrated_url).taskq("create", "note", "1h")
    variables = {"TASKQ_ADMIN_TOKEN": TOKEN}
    server = project.start("taskq", "admin", "--port=0", "--actions", env=variables)
    url = re.search(r"http://\S+", server.wait_for_log("with actions").log)[0]

    with connected(url) as client:
        operator = Operator(client).sign_in()
        page = operator.submit(operator.open("/schedules/1").form("run"))

    assert "Fired as task" in page.text and " sent " in page.text
    assert TOKEN not in server.wait_for_log("/schedules/1/run").log


def test_a_terminal_is_shown_a_made_up_token(project, migrated_url):
    project.write(taskq_url=migrated_url)
    screen, terminal = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "celery",
        "-A",
        "proj",
        "taskq",
        "admin",
        "--port=0",
        "--actions",
    ]
    with (
        subprocess.Popen(command, cwd=project.folder, stdout=terminal) as server,
        open(screen) as lines,
    ):
        os.close(terminal)
        try:
            url, token = re.search(r"http://\S+", next(lines))[0], next(lines).split()[-1]
            with connected(url) as client:
                visitor = Operator(client)
                assert visitor.submit(visitor.open("/").form("sign-in"), token=token).status == 200
        finally:
            server.kill()


@pytest.mark.parametrize("option", ["--actions", "--host=0.0.0.0", "--allowed-host=ops.example"])
def test_the_command_needs_a_token_for_anything_more(project, option):
    done = project.write().taskq("admin", "--port=0", option, check=False, timeout=60)
    assert (done.returncode, "Set TASKQ_ADMIN_TOKEN" in done.stderr) == (1, True)


def test_a_taken_port_is_named():
    with listen("127.0.0.1", 0) as taken, pytest.raises(ConfigurationError, match="another --host"):
        listen(*taken.getsockname())


def test_a_missing_extra_is_named(project):
    project.write("import sys; sys.modules['jinja2'] = None")
    done = project.taskq("admin", "--port=0", check=False, timeout=60)
    assert "need jinja2. Install the 'admin' extra" in done.stderr
    assert "Traceback" not in done.stderr
