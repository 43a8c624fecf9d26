"""Read the text of an HTML page, with Beautiful Soup from the `documents` extra."""

import warnings
from pathlib import Path

import bs4
import webencodings
from bs4.dammit import EncodingDetector

from jblend.errors import JblendError
from jblend.host import files

# A browser starts a new line, or a new cell, at each of these.
BLOCK_TAGS = frozenset({
    "address", "article", "aside", "blockquote", "body", "br", "caption", "dd", "details", "dialog", "div", "dl", "dt",
    "fieldset", "figcaption", "figure", "footer", "form", "h1", "h2", "h3", "h4", "h5", "h6", "header", "hr", "legend",
    "li", "main", "nav", "ol", "option", "p", "pre", "section", "summary", "table", "td", "th", "title", "tr", "ul",
})  # fmt: skip
TEXT_TYPES = (bs4.NavigableString, bs4.CData)  # scripts, styles, templates and comments have subclasses of their own
# A declaration that can be read as ASCII is not in UTF-16, and the other two name no real encoding.
IGNORED_DECLARATIONS = ("utf-16le", "utf-16be", "replacement", "x-user-defined")


def read_html(path: Path, encoding: str | None) -> str:
    """Return a page's text without its markup, scripts and styles.

    It is what `BeautifulSoup.get_text()` gives, whitespace included, because that is what applications' loaders put in
    their prompts. Only where that would run two blocks together, as in "<td>1</td><td>2</td>", a newline is added.
    """
    data = files.read_bytes(path, files.LARGEST_TEXT)
    markup = files.decode_text(data, path, _choose_encoding(data, encoding))
    try:
        with warnings.catch_warnings(action="ignore", category=bs4.UnusualUsageWarning):  # as for XHTML
            page = bs4.BeautifulSoup(markup, "html.parser")
    except (bs4.ParserRejectedMarkup, ValueError) as error:
        raise JblendError(f"{path} is not readable HTML: {str(error).splitlines()[-1].strip()}") from None
    return _join_text(page).strip()


def _choose_encoding(data: bytes, requested: str | None) -> str | None:
    """Choose as a browser does: by a byte order mark, else the user's choice, else the page's own declaration.

    None leaves it to `decode_text`, which tells UTF-8, -16 and -32 apart.
    """
    _, marked = EncodingDetector.strip_byte_order_mark(data)
    if marked or requested:
        return marked or requested
    label = EncodingDetector.find_declared_encoding(data, is_html=True)
    declared = webencodings.lookup(label or "")  # on the web "iso-8859-1" means cp1252, and so on
    if declared is None or declared.name in IGNORED_DECLARATIONS:
        return None
    return declared.codec_info.name


def _join_text(page: bs4.BeautifulSoup) -> str:
    """Join the page's strings. It uses no recursion, since unclosed tags can nest thousands deep."""
    pieces: list[str] = []
    at_block_edge = False
    pending: list[bs4.PageElement | None] = [page]  # None stands for the end of a block
    while pending:
        node = pending.pop()
        if node is None:
            at_block_edge = True
        elif isinstance(node, bs4.Tag):
            if node.name in BLOCK_TAGS:
                at_block_edge = True
                pending.append(None)
            pending += reversed(node.contents)
        elif type(node) in TEXT_TYPES and str(node):
            text = str(node)
            if at_block_edge and pieces and not pieces[-1][-1].isspace() and not text[0].isspace():
                pieces.append("\n")
            pieces.append(text)
            at_block_edge = False
    return "".join(pieces)
