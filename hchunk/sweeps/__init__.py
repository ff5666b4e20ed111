"""Trains many runs, and ranks them.

A sweep (`sweep`) has a run for each point of a grid (`points`). Each arm of a point is a job (`jobs`), which runs on
this machine (`dispatch`) or on SLURM (`cluster`). A study (`study`) chooses budgets that fit its hours (`ladder`), and
searches for each arm's best setting in rounds of sweeps (`design`).
"""
