"""Reading run folders: statistics, the report and comparisons."""
