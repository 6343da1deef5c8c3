"""Fills in the forms as a browser would, and signs in as anyone."""

from html.parser import HTMLParser

from celery_taskq_beat.admin import Operator, asgi_app
from tests.admin.client import Page, client_of


class Controls(HTMLParser):
    """What a browser would post from each form of a page, and the fields that are marked."""

    def __init__(self, html):
        super().__init__()
        self.forms, self.marked, self._open = {}, [], None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        its = dict(attributes)
        if "aria-invalid" in its or "faulty" in its.get("class", ""):
            self.marked.append(its["id"].removeprefix("field-"))
        if tag == "form":
            self._fields = self.forms[its["action"]] = {}
        elif tag == "input" and its.get("type") in ("checkbox", "radio"):
            if "checked" in its:
                self._fields[its["name"]] = its.get("value", "on")
        elif tag == "input" and "name" in its:
            self._fields[its["name"]] = its.get("value", "").replace("\n", "")
        elif tag in ("select", "textarea"):
            self._open = its["name"]
            if tag == "textarea":
                self._fields[self._open] = ""
        elif (
            tag == "option" and self._open and ("selected" in its or self._open not in self._fields)
        ):
            self._fields[self._open] = its["value"]

    def handle_data(self, data):
        if self._open and self.get_starttag_text().startswith("<textarea"):
            self._fields[self._open] += data.replace("\n", "\r\n")

    def handle_endtag(self, tag):
        if tag in ("select", "textarea"):
            self._open = None


class FormPage(Page):
    """A page, and its last form."""

    def __init__(self, client, response):
        super().__init__(response)
        controls = Controls(response.text)
        self.client, self.marked = client, controls.marked
        self.action, self.fields = [(None, {}), *controls.forms.items()][-1]

    def press(self, button=None, **typed):
        """A field that is given as `None` is unticked."""
        fields = self.fields | typed | ({button: "1"} if button else {})
        data = {name: text for name, text in fields.items() if text is not None}
        return FormPage(self.client, self.client.post(self.action, data=data))

    def save(self, **typed):
        previewed = self.press("preview", **typed)
        assert previewed.status == 200, previewed.text
        return previewed.press("save")


def opened(client, path, **query):
    return FormPage(client, client.get(path, params=query or None))


def client_as(app, name="maria", role="editor", tasks=("bill",), **options):
    user = Operator(name, role)
    return client_of(asgi_app(app, authorize=lambda _: user, editable_tasks=tasks, **options))
