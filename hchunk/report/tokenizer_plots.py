"""Moved. This file goes once its importers have followed."""

from hchunk.report.plots import MEASURES as MEASURES
from hchunk.report.plots import size_plots as size_plots
