"""What a run shows of itself: warnings, report.html and the optional trackers."""
