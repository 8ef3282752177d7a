"""The report of what the passes did, for the decorator and `bf16-opt` alike."""

from bf16lower_passes.report.document import Report

__all__ = ["Report"]
