"""A trained model in terms of rows and vectors: users, top-K, fold-in and the re-ranker."""
