"""Training through a store: its optimizer, and the embeddings whose tables it holds."""
