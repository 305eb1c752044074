"""A linear layer into cross-entropy, as in a language model's head, which then goes in chunks of rows.

`logits` and `losses` find the two ends of it in the joint graph, and `rewriting` replaces them with the operator that
`operator` defines. `passes/templates/heads.py` turns that into a template kernel, under any schedule.
"""
