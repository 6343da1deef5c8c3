"""Who may look and act: host names, the sign-in token, and forms that cannot be forged."""

import hmac
import re
import secrets
import time
from collections.abc import Collection
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.responses import Response

from celery_taskq_beat.admin.visit import Visit
from celery_taskq_beat.errors import ConfigurationError

MIN_TOKEN_LENGTH = 16
SESSION_SECONDS = 12 * 3600
_BROWSER_COOKIE = "taskq_csrf"
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def _mac(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()


def _is_same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def signed(key: str, purpose: str, text: str) -> str:
    return f"{text}.{_mac(key, f'{purpose}:{text}')}"


def verified(key: str, purpose: str, given: str) -> str | None:
    """The text that was signed, if it was."""
    text = given.rpartition(".")[0]
    return text if given.isascii() and _is_same(given, signed(key, purpose, text)) else None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def host_name(authority: str) -> str:
    """Of `name:port`; empty if it cannot be read."""
    try:
        return (urlsplit(f"//{authority}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def is_local(visit: Visit) -> bool:
    """Addressed to this machine, and not passed on by a proxy on it."""
    is_proxied = any(name in visit.headers for name in _PROXY_HEADERS)
    return is_loopback(host_name(visit.headers.get("host", ""))) and not is_proxied


def is_known_host(visit: Visit, names: Collection[str]) -> bool:
    """A numeric address is safe: only a name can be pointed here by someone else's DNS."""
    host = host_name(visit.headers.get("host", ""))
    try:
        ip_address(host)
    except ValueError:
        return host == "localhost" or host in names
    return True


class Token:
    """Signing in swaps the token for a cookie that expires, and that a new token voids."""

    def __init__(self, secret: object) -> None:
        if not isinstance(secret, str) or len(secret.strip()) < MIN_TOKEN_LENGTH:
            raise ConfigurationError(
                f"The admin token must be text of at least {MIN_TOKEN_LENGTH} characters. "
                "Make one with `python -c 'import secrets; print(secrets.token_urlsafe())'`."
            )
        self._secret = secret.strip()

    def matches(self, given: str) -> bool:
        return _is_same(given.strip(), self._secret)

    def admits(self, visit: Visit) -> bool:
        expiry = verified(self._secret, "session", visit.cookies.get(self._cookie(visit), ""))
        return expiry is not None and int(expiry) > time.time()

    def sign_in(self, visit: Visit, response: Response) -> None:
        session = signed(self._secret, "session", str(int(time.time()) + SESSION_SECONDS))
        visit.set_cookie(response, self._cookie(visit), session, SESSION_SECONDS)

    def sign_out(self, visit: Visit, response: Response) -> None:
        visit.set_cookie(response, self._cookie(visit), "", 0)

    def _cookie(self, visit: Visit) -> str:
        # A host's ports share their cookies, and each may serve another app's pages.
        port = visit.headers.get("host", "").rpartition(":")[2]
        return f"taskq_session_{port}" if re.fullmatch("[0-9]{1,5}", port) else "taskq_session"


class Browser:
    """A random cookie that signs this browser's forms, so that processes need share no key."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        known = visit.cookies.get(_BROWSER_COOKIE, "")
        self._is_new = not re.fullmatch("[0-9a-f]{64}", known)
        self.key = secrets.token_hex(32) if self._is_new else known

    def form_token(self) -> str:
        """Different for each form, so that a double click can be told from a new request."""
        return signed(self.key, "form", secrets.token_hex(16))

    def nonce(self) -> str | None:
        """The posted form's one-time value, if these pages gave the form to this browser."""
        visit = self._visit
        if site := visit.headers.get("sec-fetch-site"):
            is_ours = site == "same-origin"
        else:
            origin = visit.headers.get("origin")
            is_ours = origin is None or origin.partition("://")[2] == visit.headers.get("host")
        return verified(self.key, "form", visit.form.get("csrf_token", "")) if is_ours else None

    def remember(self, response: Response) -> None:
        if self._is_new:
            self._visit.set_cookie(response, _BROWSER_COOKIE, self.key, None)
