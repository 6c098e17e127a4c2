"""A site as its user reaches it, through the API and through pages, whichever release serves it."""

import json
import re
from collections import defaultdict
from html import unescape
from html.parser import HTMLParser

import httpx

from tests.support.stack import Stack

_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}|\d+|(?<==)[^&]*")


class Site:
    """It keeps its port, token and session through every start."""

    def __init__(self, home):
        self.home, self.port = home, 0
        self.web = httpx.Client(timeout=120, trust_env=False, follow_redirects=True)

    def start(self, install):
        stack = Stack(self.home, [install.programs / "turnlens"], self.port)
        if not self.port:
            self.url, self.port = stack.url, httpx.URL(stack.url).port
            self.token = install.turnlens("token", home=self.home).strip()
            self.web.base_url = self.url
            self.web.get(stack.link)
        return stack

    @property
    def variables(self):
        return {"TURNLENS_URL": self.url, "TURNLENS_TOKEN": self.token}

    def request(self, method, address, **more):
        if address.startswith("/"):
            guard = next((value for name, value in self.web.cookies.items() if "csrf" in name), "")
            headers = {"X-CSRFToken": guard}
        else:
            address, headers = f"/api/v1/{address}", {"Authorization": f"Bearer {self.token}"}
        answer = self.web.request(method, address, headers=headers, **more)
        assert answer.is_success, f"{method} {address}: {answer.status_code} {answer.text[:500]}"
        assert "sign-in" not in answer.url.path, f"{address} asks for a sign-in"
        return answer

    def get(self, route):
        return self.request("GET", route).json()

    def post(self, route, body=None, **more):
        return self.request("POST", route, json=body, **more).json()

    def items(self, route):
        """Every item of a list, from all of its pages."""
        address, items = httpx.URL(route).copy_set_param("limit", 1000), []
        while True:
            page = self.get(str(address))
            items += page["items"]
            if not page["next"]:
                return items
            address = address.copy_set_param("after", page["next"])

    def lines(self, route):
        return [json.loads(line) for line in self.request("GET", route).content.splitlines()]

    def run_named(self, name):
        (run,) = (one for one in self.items("runs") if one["name"] == name)
        return self.get(f"runs/{run['id']}")

    def submit(self, address, **changes):
        """Post a page's last form as it is shown, with these changes, and return where it leads."""
        form = _LastForm()
        form.feed(self.request("GET", address).text)
        return self.request("POST", address, data=form.values | changes).url.path

    def bookmarks(self):
        """The addresses of every kind of page that links lead to, each with up to three kinds of query."""
        waiting, queries, found = ["/"], defaultdict(set), []
        for address in waiting:
            path, _, query = _ID.sub("", address).partition("?")
            if query not in queries[path] and len(queries[path]) < 3:
                queries[path].add(query)
                if (answer := self.web.get(address)).is_success:
                    found.append(address)
                    waiting += map(unescape, re.findall(r'<a [^>]*?href="(/[^"#]*)', answer.text))
        return found


class _LastForm(HTMLParser):
    def __init__(self):
        super().__init__()
        self.values, self._name, self._in_text = {}, None, False

    def handle_starttag(self, tag, attrs):
        given = dict(attrs)
        if tag == "form" and given.get("method") == "post":
            self.values = {}
        elif tag == "input" and "name" in given and (given.get("type") != "checkbox" or "checked" in given):
            unset = "on" if given.get("type") == "checkbox" else ""
            self.values.setdefault(given["name"], []).append(given.get("value", unset))
        elif tag in ("select", "textarea"):
            self._name, self._in_text = given["name"], tag == "textarea"
        elif tag == "option" and self._name and ("selected" in given or self._name not in self.values):
            self.values[self._name] = given["value"]

    def handle_data(self, data):
        if self._in_text:
            self.values[self._name] = data.removeprefix("\n")

    def handle_endtag(self, tag):
        self._name, self._in_text = (None, False) if tag != "option" else (self._name, False)
