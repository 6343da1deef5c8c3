"""Where the tests' Django site is, and how Django names a database."""

from pathlib import Path

from sqlalchemy import make_url

SITE = Path(__file__).parents[1] / "contrib" / "django_site"


def entry_of(url, **more):
    """The entry of DATABASES for a URL."""
    url = make_url(url)
    backend = url.get_backend_name().replace("sqlite", "sqlite3")
    found = {"USER": url.username, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
    given = {name: value for name, value in found.items() if value}
    given |= {"OPTIONS": {"charset": "utf8mb4"}} if backend == "mysql" else {}
    return {"ENGINE": f"django.db.backends.{backend}", "NAME": url.database, **given, **more}
