"""Moved. This file goes once its importers have followed."""

from hchunk.report.views import bench_sections

sections = bench_sections
