"""Moved. This file goes once its importers have followed."""

from hchunk.report.table import write_csv as write_csv
