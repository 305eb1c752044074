"""Dynamic sizes in an exported problem: which numbers vary, their symbols, and the sizes at which a graph holds."""
