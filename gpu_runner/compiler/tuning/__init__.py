"""The cost model, and the schedules that are worth measuring."""
