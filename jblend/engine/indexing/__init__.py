"""From users' files to a store: read documents, split them, and encode the chunks."""
