"""Format the analysis as tables, figures, text and the HTML report."""
