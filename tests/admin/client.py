"""Reads pages and posts their forms, as a browser would."""

from html.parser import HTMLParser
from typing import NamedTuple

import httpx
import pytest
from starlette.testclient import TestClient

from tests.admin.scene import TOKEN
from tests.support.databases import DATABASES

on_every_database = pytest.mark.parametrize("store_kind", DATABASES, indirect=True)


def client_of(application, url="http://localhost"):
    return TestClient(application, base_url=url)


def connected(url):
    return httpx.Client(base_url=url, trust_env=False, timeout=60, follow_redirects=True)


class Form(NamedTuple):
    action: str
    fields: dict


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.response, self.status = response, response.status_code
        self.elements, self.forms, self._texts = [], [], []
        self.feed(response.text)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.elements.append((tag, attributes))
        if tag == "form":
            self.forms.append(Form(attributes["action"], {}))
        elif attributes.get("type") == "checkbox" and "checked" not in attributes:
            pass
        elif tag in ("input", "button") and "name" in attributes:
            self.forms[-1].fields[attributes["name"]] = attributes.get("value", "")

    def handle_data(self, data):
        self._texts.append(data)

    def form(self, verb):
        return next(form for form in self.forms if form.action.split("?")[0].endswith(f"/{verb}"))

    def links(self, having="href", value=None):
        return [
            attributes["href"]
            for tag, attributes in self.elements
            if tag == "a" and having in attributes and value in (None, attributes[having])
        ]


class Operator:
    def __init__(self, client):
        self.client = client

    def open(self, path, **query):
        return Page(self.client.get(path, params=query or None))

    def walk(self, path, between=lambda: None, **query):
        """The links of a list's rows, on every page. `between` is called before each next page."""
        page = self.open(path, **query)
        links = page.links("class", "name")
        while following := page.links("rel", "next"):
            between()
            page = self.open(following[0])
            links += page.links("class", "name")
        assert page.status == 200
        return links

    def submit(self, form, headers=None, **fields):
        return Page(self.client.post(form.action, data=form.fields | fields, headers=headers))

    def sign_in(self, path="/"):
        assert self.submit(self.open(path).form("sign-in"), token=TOKEN).status == 200
        return self
