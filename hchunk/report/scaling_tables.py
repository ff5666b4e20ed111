"""Moved. This file goes once its importers have followed."""

from hchunk.report.scaling import ranking_table as ranking_table
