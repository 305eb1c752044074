"""A suite of problems: its progress, budget, totals and plot."""
