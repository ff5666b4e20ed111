"""Moved. This file goes once its importers have followed."""

from hchunk.report.verdict import caveats as caveats
from hchunk.report.verdict import no_verdict as no_verdict
