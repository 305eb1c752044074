"""Judges a kernel: the cascade runs the gates, which compare a candidate's process with the reference's."""
