"""Cut a long document at the ends of paragraphs, or else of sentences. A cut in mid-sentence costs much quality."""

import re
from collections.abc import Callable

from semantic_text_splitter import MarkdownSplitter, TextSplitter

# A line end that only wraps a paragraph: it follows a long line, and the next is neither blank, a list item nor markup.
SOFT_LINE_BREAK = re.compile(r"(?<=[^\n]{30})\n(?=[^\n])(?![ \t]*(?:[-*+#>|`~=]|[0-9]+[.)] ))")


def split(text: str, max_tokens: int, count_tokens: Callable[[str], int], markdown: bool) -> list[str]:
    """Split a text into chunks of up to `max_tokens`. Only a sentence longer than that is cut between words."""
    splitter_class = MarkdownSplitter if markdown else TextSplitter
    splitter = splitter_class.from_callback(count_tokens, max_tokens)
    # The library prefers a line end to a sentence end, and in wrapped text most line ends lie inside sentences.
    # So it is shown spaces for those. The offsets stay the same, and the chunks are cut from the original.
    unwrapped = SOFT_LINE_BREAK.sub(" ", text)
    return [text[start : start + len(chunk)] for start, chunk in splitter.chunk_indices(unwrapped)]
