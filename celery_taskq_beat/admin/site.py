"""Takes a visit through the access checks to its page or action. It blocks, so use a thread."""

import logging
from collections.abc import Collection, Iterable
from importlib.resources import files
from typing import Any
from urllib.parse import quote, unquote

from celery import Celery
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from celery_taskq_beat.admin import access
from celery_taskq_beat.admin.access import Browser, Token
from celery_taskq_beat.admin.pages import AdminPage, Context
from celery_taskq_beat.admin.rendering import render
from celery_taskq_beat.admin.roles import Operator, Role, task_names
from celery_taskq_beat.admin.routes import ACTIONS, PAGES, match
from celery_taskq_beat.admin.visit import Visit
from celery_taskq_beat.errors import (
    ConfigurationError,
    InvalidInput,
    NotFound,
    OverlapRefused,
    SingletonCollision,
    StoreError,
    StoreNotReady,
    TaskqError,
)
from celery_taskq_beat.model import values

logger = logging.getLogger("celery_taskq_beat.admin")

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_ASSETS = {"/style.css": "text/css", "/icon.svg": "image/svg+xml"}
_NOTICE_COOKIE = "taskq_notice"


class Site:
    """`hosts` is `None` when mounted, since the application then checks the Host header."""

    def __init__(
        self,
        app: Celery,
        *,
        token: str | None,
        actions: bool,
        show_arguments: bool,
        editable_tasks: Iterable[Any] = (),
        is_guarded: bool = False,
        hosts: Collection[str] | None = None,
    ) -> None:
        if not isinstance(app, Celery):
            raise ConfigurationError(f"app is a {type(app).__name__}. Give the Celery app.")
        self.app = app
        self.token = None if token is None else Token(token)
        # Who a request is from, if `authorize` says no more than True.
        self.anyone = Operator(None, "operator" if values.flag("actions", actions) else "viewer")
        self.editable_tasks = task_names(editable_tasks)
        self.shows_arguments = values.flag("show_arguments", show_arguments)
        self._hosts = hosts
        self._is_open = not (self.token or is_guarded)
        if self._is_open and (hosts is None or hosts or self.anyone.may("operator")):
            raise ConfigurationError(
                "The admin pages would be open to anyone. Give token=, or authorize=, "
                "a function that takes the request and returns True to let it in."
            )

    def respond(self, visit: Visit, *, verdict: Operator | bool = True) -> Response:
        """`verdict` is what `authorize` said of the request."""
        response = self._refuse_host(visit) or _asset(visit)
        if response is None:
            exchange = _Exchange(
                self, visit, verdict if isinstance(verdict, Operator) else self.anyone
            )
            response = exchange.answer(bool(verdict))
            exchange.browser.remember(response)
        response.headers.update(HEADERS)
        return response

    def _refuse_host(self, visit: Visit) -> Response | None:
        is_known = self._hosts is None or access.is_known_host(visit, self._hosts)
        if access.is_local(visit) if self._is_open else is_known:
            return None
        return PlainTextResponse(
            "These pages are not served under this host name, or through a proxy. "
            "Set TASKQ_ADMIN_TOKEN, and start them with --allowed-host NAME.",
            400,
        )


def _asset(visit: Visit) -> Response | None:
    if visit.path not in _ASSETS:
        return None
    content = files(__package__).joinpath("static", visit.path[1:]).read_bytes()
    return Response(content, media_type=_ASSETS[visit.path])


class _Exchange:
    """One visit and its answer."""

    def __init__(self, site: Site, visit: Visit, operator: Operator) -> None:
        self.site = site
        self.visit = visit
        self.browser = Browser(visit)
        self.nonce = self.browser.nonce() if visit.method == "POST" else None
        self.context = Context(
            site.app, visit, site.shows_arguments, self.nonce, operator, site.editable_tasks
        )
        self.operator = operator
        self.is_admitted = False

    def answer(self, is_authorized: bool) -> Response:
        visit, token = self.visit, self.site.token
        if not is_authorized:
            return self._notice(403, "Not allowed", "Sign in as someone who may see these pages.")
        if token and not token.admits(visit):
            return self._sign_in(token)
        self.is_admitted = True
        try:
            if visit.method in ("GET", "HEAD"):
                return self._show()
            return self._act()
        except (StoreNotReady, ConfigurationError) as error:
            return self._notice(503, "The store is not ready", str(error))
        except StoreError as error:
            return self._notice(503, "The store does not answer", str(error))
        except NotFound as error:
            return self._notice(404, "Not found", str(error))
        except InvalidInput as error:
            return self._notice(400, "That cannot be looked up", str(error))

    def _sign_in(self, token: Token) -> Response:
        visit, problem = self.visit, None
        wanted = f"{visit.path}?{visit.query}".rstrip("?")
        if visit.method == "POST" and visit.path == "/sign-in":
            wanted = visit.form.get("next", "/")
            if not self.nonce:
                problem = "The form has expired, or cookies are off. Try again."
            elif not token.matches(visit.form.get("token", "")):
                problem = "That is not the token."
            else:
                response = self._redirect(wanted)
                token.sign_in(visit, response)
                return response
        page = AdminPage("sign_in", {"next": wanted, "problem": problem})
        refusal = self._render(page, 401)
        refusal.headers["WWW-Authenticate"] = 'Cookie realm="taskq"'
        return refusal

    def _show(self) -> Response:
        visit = self.visit
        page = match(PAGES, visit.path)
        if page is None:
            if match(ACTIONS, visit.path) or visit.path == "/sign-in":
                return self._redirect(f"{visit.path.rpartition('/')[0]}?{visit.query}")
            raise NotFound("There is no such page.")
        if not self.operator.may(page.role):
            return self._notice(403, "Not allowed", self._lacking(page.role))
        left = visit.cookies.get(_NOTICE_COOKIE)
        notice = left and access.verified(self.browser.key, "notice", left)
        response = self._render(page.view(self.context), 200, done=notice and unquote(notice))
        if left:
            visit.set_cookie(response, _NOTICE_COOKIE, "", 0)
        return response

    def _act(self) -> Response:
        visit, token = self.visit, self.site.token
        action = match(ACTIONS, visit.path)
        if visit.method != "POST" or not (action or visit.path in ("/sign-in", "/sign-out")):
            return self._notice(405, "Nothing was done", "There is no such action.")
        if not self.nonce:
            advice = "The form has expired, or is another site's. Open the page anew and try again."
            return self._notice(403, "Nothing was done", advice)
        if action is None:
            response = self._redirect(visit.form.get("next", "/"))
            if token and visit.path == "/sign-out":
                token.sign_out(visit, response)
            return response
        if not self.operator.may(action.role):
            return self._notice(403, "Nothing was done", self._lacking(action.role))
        try:
            done = action.view(self.context)
        except StoreError:
            raise
        except TaskqError as error:
            page = match(PAGES, visit.path.rstrip("/").rpartition("/")[0])
            assert page is not None
            may_force = isinstance(error, SingletonCollision | OverlapRefused)
            shown = page.view(self.context)
            return self._render(shown, 409, refusal=str(error), may_force=may_force)
        logger.info("admin: %s: %s", values.printable(visit.path), values.printable(done.notice))
        response = self._redirect(done.page)
        notice = access.signed(self.browser.key, "notice", quote(done.notice, safe=""))
        visit.set_cookie(response, _NOTICE_COOKIE, notice, 60)
        return response

    def _lacking(self, role: Role) -> str:
        if self.operator == Operator(None, "viewer") and role == "operator":
            return "These pages are read-only. Serve them with --actions, or actions=True."
        return f"That needs the role {role}, and yours is {self.operator.role}."

    def _redirect(self, wanted: str) -> Response:
        """Only ever to one of these pages."""
        is_page = wanted.startswith("/") and "//" not in wanted.partition("?")[0]
        is_page = is_page and match(PAGES, wanted.partition("?")[0]) is not None
        return RedirectResponse(self.visit.url(wanted.rstrip("?") if is_page else "/"), 303)

    def _notice(self, status: int, title: str, text: str) -> Response:
        return self._render(AdminPage("notice", {"title": title, "text": text}), status)

    def _render(self, page: AdminPage, status: int, **notices: object) -> Response:
        site = self.site
        frame = {
            "url": self.visit.url,
            "path": self.visit.path,
            "form_token": self.browser.form_token,
            "is_admitted": self.is_admitted,
            "app_name": site.app.main if self.is_admitted else None,
            "operator": self.operator,
            "may": self.operator.may,
            "has_actions": self.operator.may("operator"),
            "editable_tasks": site.editable_tasks,
            "has_token": site.token is not None,
            "done": None,
            "refusal": None,
        }
        return HTMLResponse(render(page.template, frame | notices | page.values), status)
