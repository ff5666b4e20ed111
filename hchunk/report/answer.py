"""Moved. This file goes once its importers have followed."""

from hchunk.report.scaling import answer as answer
from hchunk.report.scaling import at_top_budget as at_top_budget
