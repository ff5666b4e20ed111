"""Tables, plots, pages and exports: the only place, with `cli`, that formats a result."""
