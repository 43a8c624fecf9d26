"""The fixed texts that chunks are encoded with. They are part of every stored key: never edit one, add a new name."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from jblend.errors import JblendError
from jblend.prompt import Ids, Prompt
from jblend.tokenizer import Tokenizer

REPEAT = "Repeat the text above exactly, word for word.\n\n"

NEUTRAL_SYSTEM = "You are a helpful assistant. Answer the question using the documents."
NEUTRAL_DATE = datetime(2025, 1, 1)  # some chat headers print the date, which would change every key daily
NEUTRAL_PASSAGES = (
    "A glacier forms where more snow falls in winter than melts in summer. Over many years the weight of new layers "
    "presses the older snow into dense ice, which begins to creep downhill under its own weight. As it moves, the ice "
    "plucks rock from its bed and grinds the valley into a broad trough with steep sides. Ridges of gravel, known as "
    "moraines, mark the places where the front once stood. About a tenth of the land on Earth is covered by such ice "
    "today, most of it near the poles.",
    "The clarinet is a woodwind instrument with a single reed and a nearly cylindrical bore. It was developed in the "
    "early 18th century from a simpler folk pipe, and by 1800 it had a regular seat in the orchestra. Makers usually "
    "turn the body from dense African blackwood, although student models are often moulded in plastic. Its range "
    "spans more than three octaves, and its tone changes markedly from the dark low register to the bright high one. "
    "It is also common in military bands and in jazz.",
    "Double-entry bookkeeping records every transaction twice, as a debit in one account and as an equal credit in "
    "another. Merchants in the trading cities of Italy were using the method by the 14th century, and printed manuals "
    "later spread it across Europe. Because the two columns must always agree, many mistakes reveal themselves when "
    "the books are totalled. Modern accounting software still follows the same rule, and companies draw their annual "
    "balance sheets from these records.",
    "Honey bees live in colonies of one queen, a few hundred drones and tens of thousands of workers. A young worker "
    "first cleans cells and feeds the larvae, then builds comb, and only in her last weeks flies out to gather nectar "
    "and pollen. A forager that has found good flowers performs a dance on the comb, which tells the others the "
    "direction and the distance. In cold weather the colony clusters tightly and lives on its stored honey until "
    "spring.",
)


def preamble_ids(preamble: str | Sequence[int] | None, tokenizer: Tokenizer | None) -> Ids:
    """The tokens that the `preamble` setting stands for. The default is neutral wherever there is a tokenizer."""
    if preamble is not None and not isinstance(preamble, str):
        return tuple(preamble)
    if preamble == "none" or (preamble is None and tokenizer is None):
        return ()
    if tokenizer is None:
        raise JblendError('the neutral preamble is text, and this model has no tokenizer; pass "none" or token ids')

    def behind(system: str | None) -> Ids:
        laid_out = tokenizer.lay_out(Prompt(system=system, documents=NEUTRAL_PASSAGES, question=""), NEUTRAL_DATE)
        return laid_out.ids[: laid_out.chunk_spans[-1][1]]

    with suppress(JblendError):  # some templates refuse a system turn
        return behind(NEUTRAL_SYSTEM)
    return behind(None)
