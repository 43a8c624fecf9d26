"""Generate seeded tasks that need no download: RULER's kinds (arXiv 2404.06654), and an answer that spans chunks."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from jblend.evaluation.tasks.example import Example

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
SYLLABLES_PER_NAME = 3
# A sentence of filler takes one phrase from each list: who, did, what, when.
FILLER_PHRASES = (
    ["The miller", "A young surveyor", "The harbour master", "An old teacher", "The night porter",
     "A travelling doctor", "The town clerk", "A retired pilot", "The head gardener", "A local painter"],
    ["repaired", "measured", "painted", "inspected", "described", "cleaned", "photographed", "sold", "moved", "opened"],
    ["the wooden bridge", "a broken clock", "the north gate", "an empty barn", "the water tank", "a fishing boat",
     "the stone tower", "a narrow staircase", "the market hall", "an iron stove"],
    ["before the rain came", "late in the autumn", "after a long delay", "with help from a neighbour",
     "during the holidays", "early one morning", "for the second time", "despite the cold"],
)  # fmt: skip


class Puzzle(NamedTuple):
    """A question, and the sentences to hide in the filler."""

    facts: list[str]  # the answer needs these. They keep their order, in different documents where there are enough
    decoys: list[str]  # these look alike, and go anywhere
    question: str
    answers: list[str]


def needles(random: Random, count: int) -> Puzzle:
    """Give `count` keys a number each, and ask for one."""
    keys = _random_names(random, count)
    numbers = _random_numbers(random, count)
    sentences = [f"The code for {key} is {number}." for key, number in zip(keys, numbers, strict=True)]
    question = f"What is the code for {keys[0]}?"
    return Puzzle(facts=sentences[:1], decoys=sentences[1:], question=question, answers=numbers[:1])


def values(random: Random, count: int) -> Puzzle:
    """Give one key `count` numbers, and ask for all."""
    (key,) = _random_names(random, 1)
    numbers = _random_numbers(random, count)
    facts = [f"One of the codes for {key} is {number}." for number in numbers]
    return Puzzle(facts=facts, decoys=[], question=f"What are all the codes for {key}?", answers=numbers)


def variables(random: Random, count: int) -> Puzzle:
    """Hand a value down a chain of `count` variables, and ask for them all. One more variable has another value."""
    decoy_name, *chain = [name.upper() for name in _random_names(random, count + 1)]
    value, decoy_value = _random_numbers(random, 2)
    facts = [f"VAR {name} = {source}." for name, source in zip(chain, [value, *chain], strict=False)]
    question = f"Which variables are assigned the value {value}, directly or through another variable?"
    return Puzzle(facts=facts, decoys=[f"VAR {decoy_name} = {decoy_value}."], question=question, answers=chain)


def bridge(random: Random, count: int) -> Puzzle:
    """Say where `count` people live, and elsewhere each place's code, so that no chunk alone gives the answer."""
    names = _random_names(random, 2 * count)
    numbers = _random_numbers(random, count)
    people = names[::2]
    places = names[1::2]
    homes = [f"{person} lives in the village of {place}." for person, place in zip(people, places, strict=True)]
    codes = [f"The postal code of {place} is {number}." for place, number in zip(places, numbers, strict=True)]
    question = f"What is the postal code of the village where {people[0]} lives?"
    return Puzzle(facts=[homes[0], codes[0]], decoys=homes[1:] + codes[1:], question=question, answers=numbers[:1])


GENERATORS: dict[str, Callable[[Random, int], Puzzle]] = {
    generator.__name__: generator for generator in (needles, values, variables, bridge)
}


def generate_example(generator: str, seed: int, index: int, facts: int, documents: int, sentences: int) -> Example:
    """Hide a puzzle of size `facts` in `documents` documents, which have `sentences` sentences of filler each."""
    random = Random(f"{generator} {seed} {index}")
    puzzle = GENERATORS[generator](random, facts)
    texts = [[_filler_sentence(random) for _ in range(sentences)] for _ in range(documents)]

    gold = random.sample(range(documents), min(len(puzzle.facts), documents))
    document_of_fact = sorted(gold + random.choices(gold, k=len(puzzle.facts) - len(gold)))
    for document in sorted(gold):
        its_facts = [fact for fact, home in zip(puzzle.facts, document_of_fact, strict=True) if home == document]
        offset = random.randint(0, sentences)
        texts[document][offset:offset] = its_facts
    for decoy in puzzle.decoys:
        text = random.choice(texts)
        text.insert(random.randint(0, len(text)), decoy)
    return Example(
        id=str(index),
        source=index,
        question=puzzle.question,
        documents=tuple(map(" ".join, texts)),
        listed_answers=tuple(puzzle.answers),
        gold=frozenset(gold),
    )


def _filler_sentence(random: Random) -> str:
    return " ".join(random.choice(phrases) for phrases in FILLER_PHRASES) + "."


def _random_names(random: Random, count: int) -> list[str]:
    """Make up different names, all of one length, so that none lies inside another."""
    base = len(SYLLABLES)  # a name is a number whose digits are syllables
    return [
        "".join(SYLLABLES[number // base**digit % base] for digit in range(SYLLABLES_PER_NAME)).title()
        for number in random.sample(range(base**SYLLABLES_PER_NAME), count)
    ]


def _random_numbers(random: Random, count: int) -> list[str]:
    return [str(number) for number in random.sample(range(10_000, 100_000), count)]
