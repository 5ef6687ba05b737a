"""Shows runs to people: status, progress, logs, lists and the HTML report. It imports no torch."""
