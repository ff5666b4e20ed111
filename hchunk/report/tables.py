"""Moved. This file goes once its importers have followed."""

from hchunk.report.breakdowns import breakdowns as breakdowns
from hchunk.report.breakdowns import mixture_table as mixture_table
from hchunk.report.table import amount as amount
from hchunk.report.verdict import pair_sentences

verdicts = pair_sentences
