"""Moved. This file goes once its importers have followed."""

from hchunk.report.views import cache_view as cache_view
from hchunk.report.views import check_view as check_view
from hchunk.report.views import plan_view as plan_view
from hchunk.report.views import prepared_view as prepared_view
from hchunk.report.views import study_view as study_view
from hchunk.report.views import sweep_view as sweep_view
