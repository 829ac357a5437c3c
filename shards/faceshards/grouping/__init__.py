"""Groups, duplicates, splits and the audit."""
