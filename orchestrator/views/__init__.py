"""A run as people read it, on the dashboard and in report.html."""
