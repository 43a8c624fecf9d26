"""The fixed texts that chunks are encoded with. They are part of stored keys: never edit one, add a new name."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from jblend.errors import JblendError
from jblend.text.prompt import Prompt, TokenIds
from jblend.text.tokenizer import Tokenizer

# The digest pass runs a chunk and then this instruction, whose queries rank the chunk's tokens. It is QCFuse's.
REPEAT = "Repeat the previous context exactly."

# A chunk encoded alone would make attention sinks of its first tokens. So it is encoded behind this "neutral" prompt.
NEUTRAL_SYSTEM = "You are a helpful assistant. Answer the question using the documents."
NEUTRAL_DATE = datetime(2025, 1, 1)  # some chat headers print the date, which would change every key daily
# Whole paragraphs with dates and figures, as retrieved text has. Behind them, KV is closer to that of a real prompt
# than behind plainer prose, many short passages, or twice as much text.
NEUTRAL_PASSAGES = (
    "Enzymes are proteins that speed up chemical reactions in living cells. Each binds a particular molecule, called "
    "its substrate, at a region known as the active site, and lowers the energy that the reaction needs. Their "
    "activity depends on temperature and acidity (pH), and most lose their shape above about 45 °C. Many drugs work "
    "by blocking them. The first was isolated in 1833, but it was not until the 20th century that their structure was "
    "understood.",
    "In law, a contract is an agreement that the courts will enforce. Most systems require an offer, an acceptance "
    "and an intention to be bound, although they differ on whether something of value must also be exchanged. If one "
    "party fails to perform, the other may claim damages, which are meant to put it in the position that it would "
    "otherwise have held. Some scholars argue that this rule encourages efficient behaviour, while others regard it "
    "as unfair.",
    "The Institute's first director was a British engineer and politician. After studying at the University of Leeds, "
    "she worked on radio equipment during the Second World War. She was elected to Parliament in 1950 and served as a "
    "junior minister from 1955 to 1959, when she resigned over the government's plan to close the research stations. "
    'Her critics called the decision "a needless gesture"; however, the plan was withdrawn the following year.',
    "The town of Harwick was founded in 1791 by settlers from the coast, who named it after their ship. It grew "
    "slowly until the railway arrived in 1868, when several mills were built along the river. A fire destroyed much "
    "of the centre in 1904, and the council rebuilt it in brick. At the 2010 census the population was 23,412, of "
    "whom 18.5% were under the age of 15. The largest employers today are a hospital, a technical college and a paper "
    "company.",
)


def preamble_ids(preamble: str | Sequence[int] | None, tokenizer: Tokenizer | None) -> TokenIds:
    """Return the tokens that the `preamble` setting stands for. None is "neutral" wherever there is a tokenizer."""
    if preamble is not None and not isinstance(preamble, str):
        return tuple(preamble)
    if preamble == "none" or (preamble is None and tokenizer is None):
        return ()
    if tokenizer is None:
        raise JblendError(f'the {preamble} preamble is text, and this model has no tokenizer; pass "none" or token ids')
    if preamble == "bos":
        return tokenizer.bos
    with suppress(JblendError):  # some templates refuse a system turn
        return _neutral_ids(tokenizer, NEUTRAL_SYSTEM)
    return _neutral_ids(tokenizer, system=None)


def _neutral_ids(tokenizer: Tokenizer, system: str | None) -> TokenIds:
    """Return the chat header and the neutral passages, up to where one more document would start."""
    prompt = tokenizer.lay_out(Prompt(system=system, documents=NEUTRAL_PASSAGES, question=""), NEUTRAL_DATE)
    _, passages_end = prompt.chunk_spans[-1]
    return prompt.ids[:passages_end]
