"""Trains many runs, and ranks them.

A sweep (`sweep`) has a run for each point of a grid (`points`). Each arm of a point is a job (`jobs`), which runs on
this machine (`dispatch`) or on SLURM (`cluster`). A study (`study`) times the machine (`costs`), and chooses budgets
(`ladder`) whose expected time (`forecast`) fits its hours. At each budget it searches for each arm's best setting
(`design`), in rounds of jobs (`rounds`), and it ends with a config for the next budget (`next_run`). Both kinds revise
their time left as they go (`pace`).
"""
