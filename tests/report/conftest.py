from html.parser import HTMLParser

import pytest


class Parsed(HTMLParser):
    """The tags, links, text and table rows of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text, self.rows, self.in_cell = set(), [], "", [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("th", "td"):
            self.rows[-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("th", "td")

    def handle_data(self, data):
        self.text += data
        if self.in_cell:
            self.rows[-1][-1] += data


@pytest.fixture
def parsed():
    return Parsed
