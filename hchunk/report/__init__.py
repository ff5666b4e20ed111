"""Formats typed results as tables, sentences, plots and pages.

- How things are shown: `table` has the table type and its five formats, `display` shows a result in a terminal or a
  notebook, and `templates` holds the HTML.
- What is shown: `verdict`, `breakdowns`, `why`, `scaling`, `models`, `tokenizers` and `plots`. `views` puts these
  together for each command.
- What is written: `pages` (a run's report and a scaling report), `explorer` and `card`. `outputs` decides whether a
  file may be replaced.
"""
