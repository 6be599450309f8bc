"""Extract the text of HTML, for --clean. What only resembles markup, such as a<b, is kept."""

import html
import re
from html.parser import HTMLParser

BLOCK_TAGS = set(
    "address article aside blockquote br caption dd div dl dt figcaption figure footer form h1 h2 "
    "h3 h4 h5 h6 header hr li main nav ol p pre section summary table title tr ul".split()
)
OTHER_TAGS = set(
    "a abbr area audio b base bdi bdo big body button canvas center cite code col colgroup del "
    "details dfn em embed fieldset font g head html i iframe img input ins kbd label legend link "
    "map mark meta noscript object option path picture q rp rt ruby s samp script select small "
    "source span strike strong style sub sup svg tbody td template textarea tfoot th thead time "
    "track tt u var video wbr".split()
)


class TextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.known_tags = BLOCK_TAGS | OTHER_TAGS
        self.script_start: int | None = None  # index into `parts` of an open <script> or <style>

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        source = self.get_starttag_text() or ""
        # In "a<b and c>d", the supposed attributes have no values.
        is_inequality = len(tag) == 1 and any(value is None for _, value in attrs)
        if re.search(r"""=\s*["']""", source):  # a quoted attribute proves that it is markup
            self.known_tags.add(tag)
            is_inequality = False
        if is_inequality or tag not in self.known_tags:
            self.parts.append(source)
        elif tag in ("script", "style"):
            self.script_start = len(self.parts)
        elif tag in ("br", "hr"):
            self.parts.append("\n")

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_starttag(tag, attrs)
        self.script_start = None

    def handle_endtag(self, tag: str) -> None:
        if tag in ("script", "style") and self.script_start is not None:
            del self.parts[self.script_start :]  # only a closed element is dropped
            self.script_start = None
        elif tag in BLOCK_TAGS:
            self.parts.append("\n")
        elif tag in ("td", "th"):
            self.parts.append(" ")
        elif tag not in self.known_tags:
            self.parts.append(f"</{tag}>")

    def handle_data(self, data: str) -> None:
        self.parts.append(data)


def strip_html(text: str) -> str:
    parser = TextExtractor()
    text = text.replace("<![CDATA[", "").replace("]]>", "") if "<![CDATA[" in text else text
    text = re.sub(r"<(?=/[^A-Za-z])", "&lt;", text)  # the parser would take it for a comment
    # A "<" that no ">" closes before the next "<" is text, but the parser would open a tag.
    text = re.sub(r"<(?=[A-Za-z][^<>]*(<|\Z))|<(?=!\[(?!if|endif))", "&lt;", text)
    parser.feed(text)
    unparsed = parser.rawdata  # an unclosed comment or script, which `close` would discard
    if parser.script_start is not None:  # the markup after an unclosed <script> is still markup
        unparsed = "".join(parser.parts[parser.script_start :]) + unparsed
        del parser.parts[parser.script_start :]
        unparsed = strip_html(re.sub(r"(?i)<(script|style)\b", "<span", unparsed))
    text = "".join(parser.parts) + html.unescape(unparsed)
    text = re.sub(r" ?\n ?", "\n", re.sub(r"[^\S\n]+", " ", text))
    return re.sub(r"\n{3,}", "\n\n", text)
