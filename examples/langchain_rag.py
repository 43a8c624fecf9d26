"""Answer with LangChain's stuff-documents chain: `python examples/langchain_rag.py FOLDER "A question?"`.

It needs `pip install ".[examples]"`, and a server that has indexed the same folder:

    jblend index FOLDER --store store
    jblend serve HuggingFaceTB/SmolLM2-360M-Instruct --store store --detect-documents

Nothing here is particular to jblend but the base URL. The server finds the passages in the prompt by itself.
"""

import argparse
from pathlib import Path

import bm25s
from langchain_classic.chains.combine_documents import create_stuff_documents_chain
from langchain_classic.chains.question_answering.stuff_prompt import CHAT_PROMPT
from langchain_core.documents import Document
from langchain_core.runnables import Runnable, RunnableLambda, RunnableParallel, RunnablePassthrough
from langchain_openai import ChatOpenAI
from langchain_text_splitters import RecursiveCharacterTextSplitter
from pydantic import SecretStr


def make_retriever(folder: Path, top: int) -> Runnable[str, list[Document]]:
    """Split the folder's text and Markdown files, and rank the pieces by BM25, which needs no embedding model."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".txt", ".md"))
    documents = [Document(path.read_text("utf-8"), metadata={"source": str(path)}) for path in paths]
    splitter = RecursiveCharacterTextSplitter(chunk_size=1000, chunk_overlap=200)
    passages = splitter.split_documents(documents)
    if not passages:
        raise SystemExit(f"{folder} has no text in .txt or .md files")

    index = bm25s.BM25()
    texts = [passage.page_content for passage in passages]
    index.index(bm25s.tokenize(texts, show_progress=False), show_progress=False)

    def retrieve(question: str) -> list[Document]:
        words = bm25s.tokenize(question, show_progress=False)
        hits = index.retrieve(words, k=min(top, len(passages)), show_progress=False)
        return [passages[number] for number in hits.documents[0]]

    return RunnableLambda(retrieve)


def make_chain(retriever: Runnable[str, list[Document]], base_url: str, model: str, max_tokens: int) -> Runnable:
    """Return a chain from a question to its `context` and its `answer`, with LangChain's own prompt."""
    llm = ChatOpenAI(base_url=base_url, model=model, api_key=SecretStr("unused"), max_completion_tokens=max_tokens)
    inputs = RunnableParallel(context=retriever, question=RunnablePassthrough())
    return inputs.assign(answer=create_stuff_documents_chain(llm, CHAT_PROMPT))


def main() -> None:
    """Answer the command line's question from its folder."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--top", type=int, default=4, help="passages in the prompt")
    parser.add_argument("--max-tokens", type=int, default=64, help="of the answer")
    arguments = parser.parse_args()

    retriever = make_retriever(arguments.folder, arguments.top)
    chain = make_chain(retriever, arguments.base_url, arguments.model, arguments.max_tokens)
    result = chain.invoke(arguments.question)
    print(result["answer"])
    print("from", ", ".join(Path(passage.metadata["source"]).name for passage in result["context"]))


if __name__ == "__main__":
    main()
