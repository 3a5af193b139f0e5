"""Results for people to read: as one HTML page, or as Markdown for a CI job's summary."""

from torchkiln.report.data import ReportData
from torchkiln.report.rendering import as_html, as_markdown

__all__ = ["ReportData", "as_html", "as_markdown"]
