"""From what the checker found to causes, places, the report and its page."""
