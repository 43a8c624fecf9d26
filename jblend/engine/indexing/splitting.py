"""Cut a long document at the ends of paragraphs, or else of sentences. A cut in mid-sentence costs much quality."""

import re
from collections.abc import Callable

from semantic_text_splitter import MarkdownSplitter, TextSplitter

# The library prefers a line end to a sentence end, and in wrapped text most line ends lie inside sentences.
WRAPPED = re.compile(r"(?<=[^\n]{30})\n(?=[^\n])(?![ \t]*(?:[-*+#>|`~=]|[0-9]+[.)] ))")


def split(text: str, most: int, tokens: Callable[[str], int], markdown: bool) -> list[str]:
    """Chunks of up to `most` tokens. Only a sentence longer than that is cut between words."""
    splitter = (MarkdownSplitter if markdown else TextSplitter).from_callback(tokens, most)
    unwrapped = WRAPPED.sub(" ", text)
    return [text[start : start + len(chunk)] for start, chunk in splitter.chunk_indices(unwrapped)]
