"""Language models: providers, the ladder that chooses among them, budgets and recordings."""
