"""Moved. This file goes once its importers have followed."""

from hchunk.report.pages import REPORT_JSON as REPORT_JSON
from hchunk.report.pages import ReportFolder as ReportFolder
from hchunk.report.pages import check_report_folder as check_report_folder
from hchunk.report.pages import write_report as write_report
