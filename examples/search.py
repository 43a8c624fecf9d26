"""Index a folder, retrieve with BM25, and answer: `python examples/search.py FOLDER "A question?"`.

It needs `pip install bm25s`. A second run encodes only what has changed.
"""

import argparse

import bm25s

from jblend import Engine, JblendError, Prompt, Sampling


def main() -> None:
    """Answer the command line's question from its folder."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--store", default="store")
    parser.add_argument("--top", type=int, default=4, help="chunks in the prompt")
    arguments = parser.parse_args()

    # Split the files into chunks, and keep each chunk's KV in the store.
    engine = Engine.from_pretrained(arguments.model, store=arguments.store)
    indexed = engine.index(arguments.folder, digests=False)  # the default selector needs none
    print(f"{indexed.chunks} chunks, of which {indexed.encoded} had to be encoded")
    passages = dict(engine.passages())  # each chunk's text, by id
    if not passages:
        raise JblendError(f"{arguments.folder} holds no text")

    # Any retriever will do, as long as it gives back the chunks' ids.
    retriever = bm25s.BM25(corpus=list(passages))
    retriever.index(bm25s.tokenize(list(passages.values()), show_progress=False), show_progress=False)
    words = bm25s.tokenize(arguments.question, show_progress=False)
    hits = retriever.retrieve(words, k=min(arguments.top, len(passages)), show_progress=False)
    best_ids = hits.documents[0].tolist()

    # A document that is named by id has its KV loaded from the store.
    documents = [{"id": id} for id in best_ids]
    prompt = Prompt(system="Answer from the documents.", documents=documents, question=arguments.question)
    completion = engine.generate(prompt, Sampling(max_tokens=64))
    print(completion.text)
    usage = completion.usage
    print(f"from {', '.join(best_ids)}; {usage.encoded} tokens encoded, {usage.recomputed} recomputed")


if __name__ == "__main__":
    try:
        main()
    except JblendError as error:
        raise SystemExit(error) from None
