"""Answer with LlamaIndex's default query engine: `python examples/llamaindex_rag.py FOLDER "A question?"`.

It needs `pip install ".[examples]"`, and a server that has indexed the same folder:

    jblend index FOLDER --store store
    jblend serve HuggingFaceTB/SmolLM2-360M-Instruct --store store --detect-documents

Nothing here is particular to jblend but the base URL. The server finds the passages in the prompt by itself.
"""

import argparse
from pathlib import Path

from llama_index.core import SimpleDirectoryReader
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.llms.openai_like import OpenAILike
from llama_index.retrievers.bm25 import BM25Retriever


def make_retriever(folder: Path, top: int) -> BM25Retriever:
    """Split the folder's text and Markdown files, and rank the pieces by BM25, which needs no embedding model."""
    documents = SimpleDirectoryReader(folder, recursive=True, required_exts=[".txt", ".md"]).load_data()
    nodes = SentenceSplitter().get_nodes_from_documents(documents)
    return BM25Retriever.from_defaults(nodes=nodes, similarity_top_k=min(top, len(nodes)))


def make_query_engine(retriever: BM25Retriever, base_url: str, model: str, max_tokens: int) -> RetrieverQueryEngine:
    """Return the engine that `index.as_query_engine()` builds, with LlamaIndex's own prompts."""
    llm = OpenAILike(
        api_base=base_url, model=model, api_key="unused", is_chat_model=True, context_window=8192, max_tokens=max_tokens
    )
    return RetrieverQueryEngine.from_args(retriever, llm=llm)


def main() -> None:
    """Answer the command line's question from its folder."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--top", type=int, default=2, help="passages in the prompt")
    parser.add_argument("--max-tokens", type=int, default=64, help="of the answer")
    arguments = parser.parse_args()

    retriever = make_retriever(arguments.folder, arguments.top)
    query_engine = make_query_engine(retriever, arguments.base_url, arguments.model, arguments.max_tokens)
    response = query_engine.query(arguments.question)
    print(response)
    print("from", ", ".join(node.metadata["file_name"] for node in response.source_nodes))


if __name__ == "__main__":
    main()
